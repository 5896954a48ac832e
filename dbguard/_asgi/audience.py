"""Checks at start-up that a `Public` route has said whom its pages are for, where it has to."""

from dbguard._asgi import dependencies
from dbguard._asgi.route import Route
from dbguard._core.policy import Public
from dbguard._core.settings import NOT_GIVEN, Per


def per_of(route: Route, public: Public, default: Per | None) -> Per | None:
    """The `per=` that applies, where `default` is the guard's. Raises ValueError without one."""
    if (credential := dependencies.credential(route.endpoint)) is not None:
        raise ValueError(
            f"{route.name} cannot be Public: it uses {credential}, and a Public hit skips "
            "its dependencies. Cache per-user data behind it, with guard.cached."
        )
    if public.per is not NOT_GIVEN:
        return public.per
    if dependencies.takes_request(route.endpoint):
        reason = "it is given the whole request, and so can read any header, cookie or state"
        more = "List any header that it reads in vary=. A per= on Guard does not count here."
    elif default is NOT_GIVEN and route.middleware:
        reason = f"the middleware {route.middleware} may choose a tenant or a user for it"
        more = "Guard(engine, per=...) says it once for all routes."
    else:
        return None if default is NOT_GIVEN else default
    raise ValueError(
        f"{route.name} must say whom its pages are for, since {reason}. If they are the same for "
        f"everyone, write Public(ttl={public.ttl:g}, per=None). Otherwise pass a function that "
        "returns the tenant or user that your middleware has chosen, as in "
        f"per=current_tenant.get. {more}"
    )
