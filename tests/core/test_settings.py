"""Bad settings raise at once, and name the setting."""

import math
from datetime import timedelta

import pytest
import sqlalchemy as sa
from starlette.responses import StreamingResponse

from dbguard import Guard, GuardMiddleware, Public
from tests.support import gate_of


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: Guard("sqlite://"), "engine must be an Engine"),
        (lambda g: Guard(capacity=0), "capacity must be at least 1"),
        (lambda g: Guard(capacity="5"), "capacity must be a whole number"),
        (lambda g: Guard(reserve=-1), "reserve must be at least 0"),
        (lambda g: Guard(name=" "), "name must be"),
        (lambda g: Guard(cache_bytes=0), "cache_bytes must be"),
        (lambda g: Guard(registry=None), "registry must be"),
        (lambda g: GuardMiddleware(None, guard=None), "guard must be a Guard"),
        (lambda g: GuardMiddleware(None, g, refusal=object()), "refusal must be"),
        (lambda g: g.critical("orders"), "starts with '/'"),
        (lambda g: g.critical(""), "starts with '/'"),
        (lambda g: g.critical("/a/*/b"), "may end in"),
        (lambda g: g.critical("PSOT /orders"), "unknown method"),
        (lambda g: g.critical(["/a"]), "pattern must be a string"),
        (lambda g: g.critical(print), r"@guard.critical\(\) with parentheses"),
        (lambda g: g.protect("/a", cache=60), "cache must be a Public"),
        (lambda g: g.protect("POST /a", cache=Public(1)), "only GET"),
        (lambda g: g.protect("/a", limit=0), "limit must be"),
        (lambda g: g.protect("/a", wait=-1), "wait must be"),
        (lambda g: g.protect("/a", fallback=object()), "fallback must be"),
        (lambda g: g.protect("/a", fallback=lambda: 0), "fallback must take one argument"),
        (lambda g: g.protect("/a", fallback=StreamingResponse(iter([]))), "only once"),
        (lambda g: g.add_listener(print), "listener must be"),
        (lambda g: Public(0), "ttl must be more than 0"),
        (lambda g: Public(math.nan), "ttl must be"),
        (lambda g: Public(math.inf), "ttl must be finite"),
        (lambda g: Public("60"), "ttl must be a number"),
        (lambda g: Public(True), "ttl must be a number"),
        (lambda g: Public(1, stale=-1), "stale must be"),
        (lambda g: Public(1, vary=["a b"]), "vary must list header names"),
        (lambda g: Public(1, vary="*"), "vary must list header names"),
        (lambda g: Public(1, vary=["Authorization"]), "skips authentication"),
    ],
)
def test_bad_settings(new_guard, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(new_guard())


@pytest.mark.parametrize(
    ("pool", "options", "message"),
    [
        ({"size": None, "poolclass": sa.NullPool}, {}, "no bound, so pass capacity="),
        ({"max_overflow": -1}, {}, "no bound, so pass capacity="),
        ({"size": 0}, {}, "no bound, so pass capacity="),
        ({}, {"capacity": 6}, "capacity must be at most the 5"),
        ({}, {"reserve": 5}, "reserve must be less than the 5"),
    ],
)
def test_settings_that_do_not_fit_the_pool(sync_engine, new_guard, pool, options, message):
    good = sync_engine(9)
    with pytest.raises(ValueError, match=message):
        new_guard(good, sync_engine(**pool), **options)
    new_guard(good)  # The guard that failed has let go of it.


@pytest.mark.parametrize(("size", "reserve"), [(1, 0), (2, 1), (5, 1), (100, 1)])
def test_a_reserve_is_kept_once_a_critical_route_is_declared(sync_engine, new_guard, size, reserve):
    guard = new_guard(engine := sync_engine(size))
    assert (gate_of(engine).capacity, gate_of(engine).reserve) == (size, 0)
    guard.critical("/orders")
    assert gate_of(engine).reserve == reserve


def test_durations_may_be_timedeltas():
    public = Public(timedelta(minutes=1), stale=timedelta(hours=1), vary="B, a")
    assert repr(public) == "Public(ttl=60.0, stale=3600.0, vary=['a', 'b'], tags=[])"
