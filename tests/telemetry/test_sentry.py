"""What Sentry's SDK makes of a refusal. It patches Starlette, so it runs in its own process."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, json, logging, sys
import httpx, sentry_sdk, sqlalchemy as sa
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from sentry_sdk.integrations.fastapi import FastApiIntegration
from sentry_sdk.integrations.starlette import StarletteIntegration
from dbguard import Guard, GuardMiddleware, testing

events = []

def keep(event, hint):
    events.append(hint["exc_info"][0].__name__)

sentry_sdk.init(
    "http://key@127.0.0.1/1",  # Nothing is sent, since `keep` returns no event.
    before_send=keep,
    send_client_reports=False,
    auto_session_tracking=False,
    auto_enabling_integrations=False,
    integrations=[StarletteIntegration(), FastApiIntegration()],
)

async def serve(wiring):
    engine = sa.create_engine(
        f"sqlite:///{sys.argv[1]}/shop.db", pool_size=1, max_overflow=0, pool_timeout=0.1
    )
    guard, app, mounted = Guard(engine, name=wiring), FastAPI(), FastAPI()
    for each in (app, mounted):
        each.get("/read")(lambda: engine.connect().close())
    app.mount("/v2", mounted)
    app.get("/bug")(lambda: 1 / 0)

    @app.post("/write")
    def write():
        with engine.connect(), engine.connect():
            pass

    if "middleware" in wiring:
        app.middleware("http")(lambda request, call_next: call_next(request))
    if "handler" in wiring:
        @app.exception_handler(Exception)
        async def log(request, error):
            logging.error("Unhandled", exc_info=error)
            return JSONResponse("Sorry", 500)
    if "wrapped" in wiring:
        app = GuardMiddleware(app, guard)
    else:
        app.add_middleware(GuardMiddleware, guard=guard)
    transport, seen = httpx.ASGITransport(app, raise_app_exceptions=False), {}
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as http:
        async def ask(name, *requests):
            events.clear()
            statuses = {(await http.request(*each)).status_code for each in requests}
            seen[name] = sorted(statuses), len(events)

        with testing.exhausted(guard):
            await ask("overload", *[("GET", "/read"), ("GET", "/v2/read"), ("POST", "/write")] * 5)
            await ask("bug", ("GET", "/bug"))
        await ask("half done", ("POST", "/write"))
    guard.close()
    return seen

print(json.dumps({each: asyncio.run(serve(each)) for each in sys.argv[2:]}))
"""
WIRINGS = ["added", "added middleware", "added handler", "wrapped", "wrapped middleware"]


@pytest.mark.real_time
@pytest.mark.slow
def test_sentry_hears_of_errors_but_not_of_refusals(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path), *WIRINGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    expected = {"overload": [[503], 0], "bug": [[500], 1], "half done": [[500], 1]}
    assert json.loads(done.stdout) == dict.fromkeys(WIRINGS, expected)
