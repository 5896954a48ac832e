"""What an endpoint's signature and FastAPI dependencies say about it."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel

from dbguard._adapters.asgi import frameworks
from dbguard._adapters.asgi.discovery import Endpoint
from dbguard._core.context import current
from dbguard._core.policy import CREDENTIALS

_CREDENTIAL = re.compile(
    r"auth|token|api.?key|(^|[-_.])(key|sid|cookie)$|secret|sess|jwt|passw|credential|signature|login",
    re.IGNORECASE,
)


def is_credential(name: str) -> bool:
    """Whether a header or cookie is one by which callers usually prove who they are."""
    return _CREDENTIAL.search(name) is not None


def handlers(found: Endpoint, method: str) -> Iterator[Any]:
    """The endpoint and whatever it wraps, from the outside in."""
    outermost = [found.endpoint]
    if inspect.isclass(found.endpoint):
        outermost.insert(0, getattr(found.endpoint, method.lower(), None))
    for call in outermost:
        seen: set[int] = set()
        while call is not None and id(call) not in seen:
            seen.add(id(call))
            yield call
            if isinstance(call, partial):
                call = call.func
            else:
                call = (
                    call.__func__ if inspect.ismethod(call) else getattr(call, "__wrapped__", None)
                )


def calls(found: Endpoint, method: str) -> list[Any]:
    nodes = (node.call for node in _walk(found.dependant) if node.call is not _passed)
    return [*handlers(found, method), *nodes]


def uses_threads(found: Endpoint, method: str) -> bool:
    return any(
        inspect.isfunction(call)
        and not inspect.iscoroutinefunction(call)
        and not inspect.isasyncgenfunction(call)
        for call in calls(found, method)
    )


def credential(found: Endpoint) -> str | None:
    """The way in which the route signs callers in, if it declares one."""
    for node in _walk(found.dependant):
        if _is_scheme(node):
            return f"the security dependency {type(node.call).__name__}"
        if getattr(node, "own_oauth_scopes", None) or getattr(node, "security_scopes", None):
            return "a dependency with security scopes"
        for name in filter(is_credential, _declared(node.cookie_params)):
            return f"the cookie {name!r}"
    named = sorted(declared_headers(found) & CREDENTIALS)
    return f"the header {named[0].decode()!r}" if named else None


def takes_request(found: Endpoint) -> bool:
    root = found.dependant
    return root is None or bool(root.request_param_name or root.http_connection_param_name)


def watch_checks(found: Endpoint) -> bool:
    """Whether the route may check a credential. If so, add a dependency that notes a pass.

    If the endpoint itself takes the credential, its check cannot be seen, so no request passes.
    """
    root = found.dependant
    if root is None:
        return False
    if _takes_credential(root) or any(d.name and _is_scheme(d) for d in root.dependencies):
        return True
    checks = [at for at, each in enumerate(root.dependencies) if _may_check(each)]
    if checks:
        # FastAPI skips a dependency whose parameters are invalid, and goes on to the next.
        skippable = any(
            node.header_params
            or node.cookie_params
            or node.query_params
            or node.path_params
            or node.body_params
            for at in checks
            for node in _walk(root.dependencies[at])
        )
        frameworks.add_dependency(
            root, len(root.dependencies) if skippable else checks[-1] + 1, _passed
        )
    return bool(checks)


async def _passed() -> None:
    if (request := current.get()) is not None:
        request.checked = request.failure is None


def _may_check(dependency: Any) -> bool:
    """Whether a dependency may check a credential. An unnamed one exists only to raise."""
    return dependency.name is None or any(
        _is_scheme(node)
        or _takes_credential(node)
        or node.request_param_name
        or node.http_connection_param_name
        for node in _walk(dependency)
    )


def _takes_credential(node: Any) -> bool:
    return any(map(is_credential, _declared([*node.header_params, *node.cookie_params])))


def _is_scheme(node: Any) -> bool:
    from fastapi.security.base import SecurityBase  # noqa: PLC0415 (FastAPI is optional)

    return isinstance(node.call, SecurityBase)


def _declared(fields: list[Any]) -> Iterator[str]:
    return (name for field in fields for name in _names(field.name, field.field_info))


def declared_headers(found: Endpoint) -> frozenset[bytes]:
    """Every name under which a declared header parameter could be sent."""
    return frozenset(
        spelling.lower().encode()
        for node in _walk(found.dependant)
        for name in _declared(node.header_params)
        for spelling in (name, name.replace("_", "-"))
    )


def path_types(found: Endpoint) -> dict[str, Any]:
    return {
        field.alias: field.field_info.annotation
        for node in _walk(found.dependant)
        for field in node.path_params
    }


def _names(name: str, info: Any) -> Iterator[str]:
    kinds = (info.annotation, *get_args(info.annotation))
    models = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]
    for model in models:
        for member in model.model_fields.items():
            yield from _names(*member)
    alias = info.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    explicit = [each for each in (*aliases, info.alias) if isinstance(each, str)]
    yield from explicit or [name]


def _walk(dependant: Any) -> Iterator[Any]:
    if dependant is not None:
        yield dependant
        for child in dependant.dependencies:
            yield from _walk(child)
