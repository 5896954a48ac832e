"""Serves a `Public` route from the cache."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from dbguard._asgi.anonymous import (
    AnonymousRequest,
    Broken,
    Key,
    Swallowed,
    Unshareable,
    anonymous_scope,
)
from dbguard._asgi.answers import Headers, marked, through
from dbguard._asgi.page import MISSES, MOST_VARY, PASS, Page, size_of
from dbguard._asgi.route import Route
from dbguard._cache.entry import Entry, Loaded
from dbguard._cache.loads import Cache, Load, Source
from dbguard._errors import Overloaded
from dbguard._runtime import TaskParker

LONGEST_KEY = 8192
_ALWAYS_IN_KEY = frozenset({b"host", b"x-forwarded-host"})
_name = itemgetter(0)

Top = Callable[[Scope], tuple[ASGIApp, dict[str, Any]] | None]
"""Gives the outermost app for a request, and the state that its lifespan made."""


class PublicRoute:
    def __init__(
        self,
        route: Route,
        cache: Cache,
        source: Source,
        headers: frozenset[bytes],
        *,
        top: Top,
        middleware: object,
    ) -> None:
        self._route = route
        self._cache = cache
        self._source = source
        self._top = top
        self._middleware = middleware
        self._declared = self._names = headers | _ALWAYS_IN_KEY

    def key(self, scope: Scope) -> tuple[Any, ...]:
        """The fields of a `Key`, in a plain tuple, which is equal to it and quicker to make."""
        names = self._names
        headers = [(name, value) for name, value in scope["headers"] if name in names]
        if len(headers) > 1:
            headers.sort(key=_name)
        return (
            scope.get("scheme", "http"),
            scope.get("root_path", ""),
            scope["path"],
            scope.get("raw_path"),
            scope.get("query_string", b""),
            tuple(headers),
        )

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Answer the request, or return False to have it go through the app."""
        key = self.key(scope)
        now = self._cache.clock()
        entry = self._cache.store.get(key, now)
        if entry is None or now >= entry.fresh_until:
            return await self._serve_loaded(Key(*key), entry, scope, receive, send)
        if entry.value is PASS:
            return False
        if entry.hit(now):
            self._load(Key(*key), scope)
        self._route.count("hit")
        headers = _replayed(entry, now)
        await self._send(entry.value, headers, scope, receive, send)
        return True

    async def _serve_loaded(
        self, key: Key, stale: Entry | None, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        started = self._load(key, scope)
        if started is None:
            return False
        load, own = started
        await load.answered.wait(TaskParker())
        route = self._route
        forward = b"dbguard; fwd=" + (b"uri-miss" if stale is None else b"stale")
        if load.entry is not None:
            if self.key(scope) != key:  # The response varies by a header that this caller sent.
                return await self.serve(scope, receive, send)
            if load.entry.value is PASS:
                return False
            route.count("loaded")
            status = forward + (b"; stored" if own else b"; collapsed")
            await self._send(load.entry.value, [(b"cache-status", status)], scope, receive, send)
            return True
        now = self._cache.clock()
        if (stale := self._cache.store.get(self.key(scope), now)) and not stale.miss:
            route.count("stale")
            page = _degraded(stale.value, "stale")
            await self._send(page, _replayed(stale, now), scope, receive, send)
        elif isinstance(load.error, Swallowed) and self._fits(load.error.page, key, scope):
            route.count("fallback")
            page = _degraded(load.error.page, "fallback")
            await self._send(page, [(b"cache-status", forward)], scope, receive, send)
        elif isinstance(load.error, Overloaded):
            await route.degrade(scope, receive, send, load.error, [(b"cache-status", forward)])
        else:
            return False
        return True

    def _fits(self, page: Page, key: Key, scope: Scope) -> bool:
        """Whether the caller sent no header that `page` varies by and its load lacked."""
        sent = {name for name, _ in scope["headers"]}
        return page.vary & sent <= {name for name, _ in key.headers}

    def _load(self, key: Key, scope: Scope) -> tuple[Load, bool] | None:
        size = len(key.path) + len(key.raw_path or b"") + len(key.query) + size_of(key.headers)
        top = self._top(scope)
        if size > LONGEST_KEY or top is None:
            return None
        app, state = top
        fetch = partial(self._fetch, key, size, app, anonymous_scope(key, scope, state))
        return self._cache.load(key, self._source, fetch)

    async def _fetch(self, key: Key, key_size: int, app: ASGIApp, scope: Scope) -> Loaded:
        route = self._route
        try:
            page = await AnonymousRequest(route.course, key, self._middleware).fetch(app, scope)
            names = self._names | page.vary
            if len(names - self._declared) > MOST_VARY:
                raise Unshareable("it varies by too many headers")
            self._names = names
        except Unshareable as verdict:
            route.log_once(f"a response was not cached because {verdict}")
            page = PASS
        except Broken as failure:
            route.log_once(f"a load failed because {failure}", failure.__cause__)
            raise
        return Loaded(page, key_size + page.size, miss=page is PASS or page.status in MISSES)

    async def _send(
        self, page: Page, extra: Headers, scope: Scope, receive: Receive, send: Send
    ) -> None:
        for name, value in scope["headers"]:
            if name == b"if-none-match" and page.known_to(value):
                page = page.not_modified()
        if self._route.cors and b"origin" not in self._names:
            # Older versions of the middleware do not say that their answer varies.
            await through(self._route.cors, partial(_replay, page, extra))(scope, receive, send)
        else:
            await _replay(page, extra, scope, receive, send)


async def _replay(page: Page, extra: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    # Middleware changes the list in place, so each reply gets its own.
    headers = page.headers + extra
    await send({"type": "http.response.start", "status": page.status, "headers": headers})
    body = b"" if scope["method"] == "HEAD" else page.body
    await send({"type": "http.response.body", "body": body})


def _replayed(entry: Entry, now: float) -> Headers:
    return [
        (b"cache-status", b"dbguard; hit; ttl=%d" % ((entry.fresh_until - now) // 1)),
        (b"age", b"%d" % (now - entry.created)),
    ]


def _degraded(page: Page, how: str) -> Page:
    return Page(page.status, marked(page.headers, how), page.body, None, page.vary)
