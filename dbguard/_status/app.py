"""The ASGI app behind `Guard.status_app`."""

import asyncio
import base64
import hashlib
import hmac
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import Receive, Scope, Send

from dbguard._core.rules import Exempt
from dbguard._monitoring.serialization import dump
from dbguard._status.actions import Action, Actions, Unconfirmed, Unknown

LARGEST_BODY = 4096
"""Bytes. A control is a few short fields."""
_HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}


class StatusApp(Exempt):
    def __init__(
        self,
        token: object,
        view_token: object,
        readings: Mapping[str, Callable[[], object]],
        actions: Actions,
    ) -> None:
        """`readings` gives the answer for each path that can only be read."""
        self._token = _checked("token", token)
        self._view_token = self._token if view_token is None else _checked("view_token", view_token)
        if view_token is not None and self._view_token == self._token:
            raise ValueError("view_token must differ from token, or it could use the controls too")
        self._readings, self._actions = readings, actions
        self._page, self._policy = _page()
        # It has threads of its own, since an overload may have taken all of the app's.
        self._threads = ThreadPoolExecutor(4, "status")
        self._under_way: dict[str, asyncio.Future[bytes]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http":
            response = await self._respond(Request(scope, receive))
            response.headers.update(_HEADERS)
            await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        path = _below_root(request.scope).strip("/")
        method = {**dict.fromkeys(("", *self._readings), "GET"), "controls": "POST"}.get(path)
        if method is None:
            return _error(404, "There is only /, /snapshot, /incidents, /report and /controls.")
        if request.method.replace("HEAD", "GET") != method:
            return _error(405, f"Use {method}.", allow=method)
        if not path:
            return HTMLResponse(self._page, headers={"content-security-policy": self._policy})
        scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
        given = token.strip().encode("latin-1")
        may_act = hmac.compare_digest(given, self._token)
        if scheme.lower() != "bearer" or not (
            may_act or hmac.compare_digest(given, self._view_token)
        ):
            return _error(401, "The token is missing or wrong.", **{"www-authenticate": "Bearer"})
        if path in self._readings:
            access = {"x-dbguard-access": "control" if may_act else "view"}
            return Response(await self._read(path), media_type="application/json", headers=access)
        if not may_act:
            return _error(403, "This token can only look. Nothing was done.")
        return await self._control(request)

    async def _read(self, path: str) -> bytes:
        """Requests that arrive while a reading is under way share it."""
        reading, loop = self._under_way.get(path), asyncio.get_running_loop()
        if reading is None or reading.done() or reading.get_loop() is not loop:
            reading = self._under_way[path] = self._in_thread(lambda: dump(self._readings[path]()))
        return await asyncio.shield(reading)

    async def _control(self, request: Request) -> Response:
        body = b""
        async for part in request.stream():
            if len(body := body + part) > LARGEST_BODY:
                return _error(413, f"The body may have {LARGEST_BODY} bytes at most.")
        try:
            action, loop = Action.model_validate_json(body), asyncio.get_running_loop()
            fleet, detail = await self._in_thread(lambda: self._actions.run(action, loop))
        except ValidationError as error:
            first = error.errors()[0]
            return _error(400, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")
        except ValueError as error:
            return _error(400, str(error))
        except Unconfirmed as question:
            return JSONResponse({"detail": str(question), "confirm": question.confirm}, 409)
        except Unknown as error:
            return _error(504, str(error))
        return JSONResponse({"fleet": fleet, "detail": detail})

    def _in_thread(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function)


def _checked(name: str, token: object) -> bytes:
    if not isinstance(token, str):
        raise TypeError(f"{name} must be a string, not {type(token).__name__}")
    if not re.fullmatch(r"[!-~]+", token.strip()):
        raise ValueError(f"{name} must be printable ASCII without spaces, and not empty")
    return token.strip().encode()


def _error(status: int, detail: str, **headers: str) -> Response:
    return JSONResponse({"detail": detail}, status, headers)


def _page() -> tuple[str, str]:
    """Return the page with its style and script inlined, and a policy that allows only those."""
    files = resources.files(__package__)
    page, allowed = files.joinpath("page.html").read_text("utf-8"), []
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        text = files.joinpath(name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        hashed = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        allowed.append(f"{tag}-src 'sha256-{hashed}'")
    closed = "default-src 'none'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    return page, "; ".join([closed, "connect-src 'self'", "img-src data:", *allowed])


def _below_root(scope: Scope) -> str:
    """The path below `root_path`, which servers may or may not have left in front of it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path
