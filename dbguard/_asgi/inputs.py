"""What a `Public` route declares that it reads of a request, and whom its pages are for."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import AliasChoices, BaseModel

from dbguard._asgi import frameworks
from dbguard._asgi.route import Route
from dbguard._core.policy import CREDENTIALS, Public
from dbguard._core.settings import NOT_GIVEN, Per


class Inputs:
    def __init__(self, route: Route) -> None:
        self._route = route
        self.dependencies = found = frameworks.dependencies(route.endpoint.route)
        headers = [parameter for each in found for parameter in each.headers.items()]
        cookies = [parameter for each in found for parameter in each.cookies.items()]
        self.headers = frozenset(
            spelling.lower().encode()
            for parameter in headers
            for name in _names(*parameter)
            for spelling in (name, name.replace("_", "-"))
        )
        """Every name under which a declared header could be sent."""
        self.cookies = sorted({name for parameter in cookies for name in _names(*parameter)})
        self.whole_request = (
            not frameworks.reads_only_parameters(route.endpoint.route)
            or any(each.takes_request for each in found)
            or any(_sees_all(model) for _, info in headers + cookies for model in _models(info))
        )
        """Some of the route's code is given the request, or all headers or cookies."""

    def per(self, public: Public, default: Per | None) -> Per | None:
        """The `per=` that applies, or a ValueError. `default` is the guard's."""
        route = self._route
        for credential in self._credentials():
            raise ValueError(
                f"{route.name} cannot be Public: it uses {credential}, and a Public hit skips "
                "its dependencies. Cache per-user data behind it, with guard.cached."
            )
        if public.per is not NOT_GIVEN:
            return public.per
        if self.whole_request:
            reason = "it is given the whole request, and so can read any header, cookie or state"
            more = "List any header that it reads in vary=. A per= on Guard does not count here."
        elif default is NOT_GIVEN and route.middleware:
            reason = f"the middleware {route.middleware} may choose a tenant or a user for it"
            more = "Guard(engine, per=...) says it once for all routes."
        else:
            return None if default is NOT_GIVEN else default
        raise ValueError(
            f"{route.name} must say whom its pages are for, since {reason}. If they are the same "
            f"for everyone, write Public(ttl={public.ttl:g}, per=None). Otherwise pass a function "
            "that returns the tenant or user that your middleware has chosen, as in "
            f"per=current_tenant.get. {more}"
        )

    def _credentials(self) -> Iterator[str]:
        """The ways in which the route declares that it signs callers in."""
        for each in self.dependencies:
            if each.is_scheme:
                yield f"the security dependency {type(each.call).__name__}"
            if each.has_scopes:
                yield "a dependency with security scopes"
        for name in sorted(self.headers & CREDENTIALS):
            yield f"the header {name.decode()!r}"


def _sees_all(model: type[BaseModel]) -> bool:
    """FastAPI gives a model all headers or cookies, and these kinds can read undeclared ones."""
    validators = model.__pydantic_decorators__.model_validators.values()
    early = any(each.info.mode != "after" for each in validators)
    return early or model.model_config.get("extra") == "allow"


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
