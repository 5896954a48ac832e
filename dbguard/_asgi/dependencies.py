"""What an endpoint's signature and FastAPI dependencies say about it."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel

from dbguard._asgi import frameworks
from dbguard._asgi.discovery import Endpoint
from dbguard._core.policy import CREDENTIALS

_HANDLER = "get_route_handler"
"""The method of a FastAPI route that reads the request. A route class of the app's may wrap it."""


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
    return [*handlers(found, method), *(node.call for node in _nodes(found))]


def credential(found: Endpoint) -> str | None:
    """The way in which the route signs callers in, if it declares one."""
    for node in _nodes(found):
        if _is_scheme(node):
            return f"the security dependency {type(node.call).__name__}"
        if getattr(node, "own_oauth_scopes", None) or getattr(node, "security_scopes", None):
            return "a dependency with security scopes"
    named = sorted(declared_headers(found) & CREDENTIALS)
    return f"the header {named[0].decode()!r}" if named else None


def takes_request(found: Endpoint) -> bool:
    """Whether any of the route's code is given the whole request, or all headers or cookies."""
    handler = getattr(type(getattr(found.route, "original_route", found.route)), _HANDLER, None)
    return not frameworks.is_own(handler) or any(
        node.request_param_name
        or node.http_connection_param_name
        or any(
            _sees_all(model)
            for field in (*node.header_params, *node.cookie_params)
            for model in _models(field.field_info)
        )
        for node in _nodes(found)
    )


def _sees_all(model: type[BaseModel]) -> bool:
    """FastAPI gives a model all headers or cookies, and these kinds can read undeclared ones."""
    validators = model.__pydantic_decorators__.model_validators.values()
    early = any(each.info.mode != "after" for each in validators)
    return early or model.model_config.get("extra") == "allow"


def _is_scheme(node: Any) -> bool:
    from fastapi.security.base import SecurityBase  # noqa: PLC0415 (FastAPI is optional)

    return isinstance(node.call, SecurityBase)


def _declared(fields: list[Any]) -> Iterator[str]:
    return (name for field in fields for name in _names(field.name, field.field_info))


def declared_headers(found: Endpoint) -> frozenset[bytes]:
    """Every name under which a declared header parameter could be sent."""
    return frozenset(
        spelling.lower().encode()
        for node in _nodes(found)
        for name in _declared(node.header_params)
        for spelling in (name, name.replace("_", "-"))
    )


def declared_cookies(found: Endpoint) -> set[str]:
    return {name for node in _nodes(found) for name in _declared(node.cookie_params)}


def path_types(found: Endpoint) -> dict[str, Any]:
    return {
        field.alias: field.field_info.annotation
        for node in _nodes(found)
        for field in node.path_params
    }


def _models(info: Any) -> list[type[BaseModel]]:
    kinds = (info.annotation, *get_args(info.annotation))
    return [each for each in kinds if isinstance(each, type) and issubclass(each, BaseModel)]


def _names(name: str, info: Any) -> Iterator[str]:
    for model in _models(info):
        for member in model.model_fields.items():
            yield from (member[0], *_names(*member))  # A model may accept the name beside an alias.
    alias = info.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    explicit = [each for each in (*aliases, info.alias) if isinstance(each, str)]
    yield from explicit or [name]


def _nodes(found: Endpoint) -> list[Any]:
    """The endpoint and its dependencies, each followed by any that the app overrides it with."""
    provider = getattr(found.route, "dependency_overrides_provider", None)
    return list(_walk(found.dependant, getattr(provider, "dependency_overrides", {})))


def _walk(node: Any, overrides: Mapping[Any, Any]) -> Iterator[Any]:
    if node is None:
        return
    yield node
    for child in node.dependencies:
        yield from _walk(child, overrides)
    if overrides and node.call in overrides:
        from fastapi.dependencies.utils import get_dependant  # noqa: PLC0415 (FastAPI is optional)

        other = {call: instead for call, instead in overrides.items() if call is not node.call}
        yield from _walk(get_dependant(path=node.path, call=overrides[node.call]), other)
