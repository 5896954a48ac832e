"""`dbguard routes`."""

import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from dbguard._asgi.frameworks import added_to, chain
from dbguard._asgi.middleware import GuardMiddleware
from dbguard._asgi.table import Row
from dbguard._cli import display
from dbguard._cli.failure import Failure


def routes(options: Namespace) -> int:
    name = options.app.strip()
    sys.path.insert(0, os.getcwd())
    try:
        app = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Failure(f"cannot load {name!r}, which should look like main:app: {error}") from None
    try:
        rows = _middleware(app() if options.factory else app, name)._site.build().rows
    except ValueError as error:
        raise Failure(error) from None
    lines = (
        {"Route": row.route.name, "Tier": row.policy.tier.value, "Policy": ", ".join(_policy(row))}
        for row in rows
        if not row.target.exempt
    )
    Console(highlight=False).print(display.table("", lines))
    return 0


def _middleware(app: Any, name: str) -> GuardMiddleware:
    for link in chain(app):
        if isinstance(link, GuardMiddleware):
            return link
        for entry in added_to(link):
            if isinstance(entry.cls, type) and issubclass(entry.cls, GuardMiddleware):
                return entry.cls(link, *entry.args, **entry.kwargs)
    raise Failure(f"{name} has no GuardMiddleware. If it is a function, add --factory")


def _policy(row: Row) -> Iterator[str]:
    policy, route = row.policy, row.route
    if (cache := policy.cache) is not None and row.target.method == "GET":
        yield f"cache {cache.ttl:g} s, stale {cache.stale:g} s"
        yield from (f"vary {header.decode()}" for header in sorted(cache.vary))
        yield from (f"tag {tag}" for tag in cache.tags.all)
    if route.fallback is not None:
        yield "fallback"
    if route.retryable:
        yield "retryable"
    if route.existence is not None:
        yield "filter"
    if policy.limit is not None:
        yield f"limit {policy.limit}"
    # Without a wait of its own or another answer to give, a request waits as the pool lets it.
    has_stale_copy = cache is not None and cache.stale > 0 and row.target.method == "GET"
    if policy.wait is not None or route.state.lane.has_fallback or has_stale_copy:
        yield f"wait {route.state.lane.max_wait:g} s"
    if route.state.deadline is not None:
        yield f"deadline {route.state.deadline:g} s"
