"""What an endpoint's signature and FastAPI dependencies say about it."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel

from dbguard._adapters.asgi.discovery import Endpoint
from dbguard._core.policy import CREDENTIALS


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


def uses_threads(found: Endpoint, method: str) -> bool:
    calls = [*handlers(found, method), *(node.call for node in _walk(found.dependant))]
    return any(
        inspect.isfunction(call)
        and not inspect.iscoroutinefunction(call)
        and not inspect.isasyncgenfunction(call)
        for call in calls
    )


def credential(found: Endpoint) -> str | None:
    """The way in which the route takes credentials, if it declares one."""
    if found.dependant is None:
        return None
    from fastapi.security.base import SecurityBase  # noqa: PLC0415 (FastAPI is optional)

    for node in _walk(found.dependant):
        if isinstance(node.call, SecurityBase):
            return f"the security dependency {type(node.call).__name__}"
        if getattr(node, "own_oauth_scopes", None) or getattr(node, "security_scopes", None):
            return "a dependency with security scopes"
        if node.cookie_params:
            return f"the cookie {node.cookie_params[0].name!r}"
    named = sorted(declared_headers(found) & CREDENTIALS)
    return f"the header {named[0].decode()!r}" if named else None


def declared_headers(found: Endpoint) -> frozenset[bytes]:
    """Every name under which a declared header parameter could be sent."""
    return frozenset(
        spelling.lower().encode()
        for node in _walk(found.dependant)
        for field in node.header_params
        for name in _names(field.name, field.field_info)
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
