"""Serves a `Public` route from the cache."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from dbguard._adapters.asgi.anonymous import (
    AnonymousRequest,
    Broken,
    Key,
    Unshareable,
    anonymous_scope,
)
from dbguard._adapters.asgi.answers import Headers, marked, through
from dbguard._adapters.asgi.page import MOST_VARY, PASS, Page, size_of
from dbguard._adapters.asgi.route import Route
from dbguard._cache.entry import LONGEST_KEY, MISSES, Entry, Loaded
from dbguard._cache.loads import Cache, Load
from dbguard._cache.source import Call, Degraded, Source
from dbguard._core.context import RequestContext, for_refresh
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.tags import Templates

_ALWAYS_IN_KEY = frozenset({b"host", b"x-forwarded-host"})
_name = itemgetter(0)

Top = Callable[[Scope], tuple[ASGIApp, dict[str, Any]] | None]
"""Gives the outermost app for a request, and the state that its lifespan made."""


class PublicRoute:
    """Also the `Codec` of its pages."""

    def __init__(
        self,
        route: Route,
        cache: Cache,
        source: Source,
        headers: frozenset[bytes],
        tags: Templates,
        *,
        top: Top,
        middleware: object,
    ) -> None:
        self._route = route
        self._cache = cache
        self._now, self._get, self._count = cache.clock, cache.store.get, route.count
        self._cors = route.cors
        self._source = source
        self._tags = tags
        self._top = top
        self._middleware = middleware
        self._declared = self._names = headers | _ALWAYS_IN_KEY
        self._last_headers: object = None

    def key(self, scope: Scope) -> tuple[Any, ...]:
        """The fields of a `Key`, in a plain tuple, which is equal to it and quicker to make."""
        names, headers = self._names, []
        for name, value in scope["headers"]:
            if name in names:
                headers.append((name, value))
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

    def replay(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None] | None:
        """What sends the fresh page if there is one, or the stale one if no load could run."""
        key, now = self.key(scope), self._now()
        entry = self._get(key, now)
        if entry is None:
            return None
        if now >= entry.replay_until or now >= entry.fresh_until:
            return self._replay_anew(entry, key, now, scope, receive, send)
        self._count("hit")
        return self._send(entry.replay, scope, receive, send)

    def _replay_anew(
        self, entry: Entry, key: tuple[Any, ...], now: float, scope: Scope, *call: Any
    ) -> Awaitable[None] | None:
        if entry.value is PASS:
            return None
        if now >= entry.fresh_until:
            if not self._route.route_state.shut():
                return None
            self._cache.wanted(self._source, key, now)
            return self._send_stale(entry, now, scope, *call)
        if entry.hit(now) and (refresh := self._call(Key(*key), scope)) is not None:
            refresh.refresh = True
            self._cache.refresh(refresh)
        self._count("hit")
        changes_in = min((entry.fresh_until - now) % 1, 1 - (now - entry.created) % 1)
        entry.replay = page = entry.value.plus(_replayed(entry, now))
        entry.replay_until = min(now + changes_in, entry.refresh_at)
        return self._send(page, scope, *call)

    async def without_load(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Answer with whatever copy there is, in this worker or in Redis."""
        key = Key(*self.key(scope))
        if (call := self._call(key, scope)) is not None:
            await self._cache.look_up(call)
        now = self._cache.clock()
        entry = self._cache.store.get(self.key(scope), now)
        if entry is None or entry.value is PASS:
            return False
        if now >= entry.fresh_until:
            await self._send_stale(entry, now, scope, receive, send)
        else:
            self._route.count("hit")
            await self._send(entry.value.plus(_replayed(entry, now)), scope, receive, send)
        return True

    def knows(self, scope: Scope) -> bool:
        """Whether the request would start no load, or one for a page that has existed."""
        key = self.key(scope)
        entry = self._cache.store.get(key, self._cache.clock())
        return self._cache.loading(key) or (entry is not None and entry.value is not PASS)

    async def load(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Answer the request by a load, or return False to have it go through the app."""
        names, key, route = self._names, self._lasting_key(scope), self._route
        before = self._cache.store.get(key, self._cache.clock())
        call = None if before and before.value is PASS else self._call(key, scope)
        if call is None:
            return False
        load = await self._cache.fetch(call)
        now = self._cache.clock()
        forward = b"dbguard; fwd=" + (b"uri-miss" if before is None else b"stale")
        if load.entry is None:
            return await self._instead(
                load, key, [(b"cache-status", forward)], scope, receive, send
            )
        if self._names is not names and self.key(scope) != key:
            # The response varies by a header that this caller sent.
            return await self.load(scope, receive, send)
        if load.entry.value is PASS:
            return False
        status = forward + (b"; stored" if load.call is call else b"; collapsed")
        route.count("loaded" if load.ran else "hit")
        headers = [(b"cache-status", status)] if load.ran else _replayed(load.entry, now)
        await self._send(load.entry.value.plus(headers), scope, receive, send)
        return True

    async def warm(self, scope: Scope, parent: RequestContext | None) -> None:
        """Replace the page, or raise and leave the old one."""
        key, route = Key(*self.key(scope)), self._route
        call, top = self._call(key, scope), self._top(scope)
        if call is None or top is None:
            raise ValueError(f"this URL of {route.name} is too long to be cached")
        app, state = top

        async def load() -> Loaded:
            request = AnonymousRequest(
                for_refresh(parent, route.route_state), key, self._middleware
            )
            request.join(None if parent is None else parent.job, route.route_state.deadline)
            return self._loaded(await request.fetch(app, anonymous_scope(key, scope, state)))

        call.loader = load
        try:
            await self._cache.replace(call)
        except (Unshareable, Broken) as failure:
            message = f"{route.name} was not warmed because {failure}"
            raise RuntimeError(message) from failure.__cause__
        except Overloaded as refusal:
            raise copy_of(refusal) from None
        if self.key(scope) != key:  # The response varies by a header that was given.
            await self.warm(scope, parent)

    def encode(self, value: Page) -> bytes:
        return value.encode()

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        return self._loaded(Page.decode(payload))

    async def _instead(
        self, load: Load, key: Key, headers: Headers, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        now, route, error = self._cache.clock(), self._route, load.error
        if (stale := self._cache.store.get(self.key(scope), now)) and not stale.miss:
            await self._send_stale(stale, now, scope, receive, send)
        elif isinstance(error, Degraded) and self._fits(error.value, key, scope):
            route.count(error.how)
            await self._send(_degraded(error.value, error.how).plus(headers), scope, receive, send)
        elif isinstance(error, Overloaded):
            await route.degrade(scope, receive, send, error, headers)
        else:
            return False
        return True

    def _fits(self, page: Page, key: Key, scope: Scope) -> bool:
        """Whether the caller sent no header that `page` varies by and its load lacked."""
        sent = {name for name, _ in scope["headers"]}
        return page.vary & sent <= {name for name, _ in key.headers}

    def _lasting_key(self, scope: Scope) -> Key:
        """Keys that are stored share their headers, which mostly are just the host."""
        *fields, headers = self.key(scope)
        last = self._last_headers
        self._last_headers = headers = last if headers == last else headers
        return Key._make((*fields, headers))

    def _call(self, key: Key, scope: Scope) -> Call | None:
        size = len(key.path) + len(key.raw_path or b"") + len(key.query) + size_of(key.headers)
        top, route = self._top(scope), self._route
        if size > LONGEST_KEY or top is None:
            return None
        app, state = top
        values = route.parameters.typed(scope) if route.parameters and self._tags.all else {}
        return Call(
            self._source,
            key,
            f"{route.name}\n{tuple(key)!a}",
            size,
            self._tags.fill(values),
            partial(self._fetch, key, app, anonymous_scope(key, scope, state)),
            self,
            Context(),
        )

    async def _fetch(self, key: Key, app: ASGIApp, scope: Scope) -> Loaded:
        route = self._route
        try:
            request = AnonymousRequest(route.route_state, key, self._middleware)
            return self._loaded(await request.fetch(app, scope))
        except Unshareable as verdict:
            route.log.problem(f"a response was not cached because {verdict}")
            return self._loaded(PASS)
        except Broken as failure:
            route.log.problem(f"a load failed because {failure}", failure.__cause__)
            raise

    def _loaded(self, page: Page) -> Loaded:
        """What the page varies by joins the key here, before anyone could be given the page."""
        if not page.vary <= self._names:
            names = self._names | page.vary
            if len(names - self._declared) > MOST_VARY:
                raise Unshareable("it varies by too many headers")
            self._names = names
        return Loaded(page, page.size, miss=page is PASS or page.status in MISSES)

    def _send_stale(
        self, entry: Entry, now: float, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        self._route.count("stale")
        page = _degraded(entry.value, "stale")
        return self._send(page.plus(_replayed(entry, now)), scope, receive, send)

    def _send(self, page: Page, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for name, value in scope["headers"]:
            if name == b"if-none-match" and page.known_to(value):
                page = page.not_modified()
        if self._cors and b"origin" not in self._names:
            # Older versions of the middleware do not say that their answer varies.
            return through(self._cors, partial(_replay, page))(scope, receive, send)
        return _replay(page, scope, receive, send)


async def _replay(page: Page, scope: Scope, receive: Receive, send: Send) -> None:
    # Middleware changes the list in place, so each reply gets its own.
    headers = page.headers.copy()
    await send({"type": "http.response.start", "status": page.status, "headers": headers})
    body = b"" if scope["method"] == "HEAD" else page.body
    await send({"type": "http.response.body", "body": body})


def _replayed(entry: Entry, now: float) -> Headers:
    return _hit_headers(int((entry.fresh_until - now) // 1), int(now - entry.created))


@lru_cache(maxsize=1024)
def _hit_headers(ttl: int, age: int) -> Headers:
    return [(b"cache-status", b"dbguard; hit; ttl=%d" % ttl), (b"age", b"%d" % age)]


def _degraded(page: Page, how: str) -> Page:
    return Page(page.status, marked(page.headers, how), page.body, None, page.vary)
