"""Serves a `Public` route from the cache."""

from collections.abc import Awaitable
from contextvars import copy_context
from functools import partial

from starlette.types import Receive, Scope, Send

from dbguard._adapters.asgi import dependencies
from dbguard._adapters.asgi.answers import Headers, marked
from dbguard._adapters.asgi.keys import Key, Keys, Known, Unshareable
from dbguard._adapters.asgi.loading import Broken, PageLoad
from dbguard._adapters.asgi.page import PASS, Page, size_of
from dbguard._adapters.asgi.reads import Reads
from dbguard._adapters.asgi.route import Route, send_whole
from dbguard._adapters.asgi.services import Services
from dbguard._cache.entry import LONGEST_KEY, MISSES, Entry, Loaded
from dbguard._cache.source import Call, Degraded, Source
from dbguard._core.context import RequestContext, for_refresh
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Public


class _Outdated(Exception):
    """A load read something that its key lacked. The key has it now."""


class PublicRoute:
    """Also the `Codec` of its pages."""

    def __init__(self, route: Route, public: Public, services: Services) -> None:
        public.tags.check(route.parameters, route.name)
        if (credential := dependencies.credential(route.endpoint)) is not None:
            raise ValueError(
                f"{route.name} cannot be Public: it uses {credential}, and a Public hit skips "
                "its dependencies. Cache per-user data behind it, with guard.cached."
            )
        self._route, self._cache, self._tags = route, services.cache, public.tags
        self._permits = services.engines.permits
        self._keys = Keys(route, public.vary, services)
        self._source = Source(route.state.lane, public.ttl, public.stale)
        self._now, self._get = self._cache.clock, self._cache.store.get
        self._open_to_all = False
        """A load that knew nothing of its caller has passed the route's checks."""

    def replay(
        self, scope: Scope, send: Send, request: RequestContext | None = None
    ) -> Awaitable[None] | None:
        """What sends the fresh page if there is one, or the stale one if no load could run.

        Without a `request`, the scope is yet to be routed, and so can start no refresh.
        """
        key, now = self._keys.of(scope, request is not None), self._now()
        entry = self._get(key, now)
        if entry is None or key is None:
            return None
        if now >= entry.replay_until or now >= entry.fresh_until:
            if entry.value is PASS:
                return None
            if now >= entry.fresh_until:
                if not self._route.state.sure_to_refuse():
                    return None
                self._cache.wanted(self._source, key, now)
                return self._send_copy(entry, now, scope, send)
            if request is None and now >= entry.refresh_at:
                return None
            if (
                entry.hit(now)
                and request
                and (call := self._call(key, scope, request))
                and call.context is not None
            ):
                call.refresh = True
                self._cache.refresh(call)
            changes_in = min((entry.fresh_until - now) % 1, 1 - (now - entry.created) % 1)
            entry.replay = entry.value.plus(_replayed(entry, now))
            entry.replay_until = min(now + changes_in, entry.refresh_at)
        self._route.count("hit")
        return _send(entry.replay, scope, send)

    async def without_load(self, request: RequestContext, scope: Scope, send: Send) -> bool:
        """Answer with whatever copy there is, in this worker or in Redis."""
        known = None
        while known is not self._keys.known:
            known, key = self._keys.known, self._keys.of(scope)
            if key is not None and (call := self._call(key, scope, request)) is not None:
                await self._cache.look_up(call)
        entry = self._get(key, now := self._now())
        if entry is None or entry.value is PASS:
            return False
        await self._send_copy(entry, now, scope, send)
        return True

    def knows(self, scope: Scope) -> bool:
        """Whether the request would start no load, or one for a page that has existed."""
        entry = self._get(key := self._keys.of(scope), self._now())
        return self._cache.loading(key) or (entry is not None and entry.value is not PASS)

    async def load(
        self, request: RequestContext, checked: bool, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """Answer the request by a load, or return False to have it go to the endpoint."""
        known, key, began = self._keys.known, self._keys.of(scope), self._now()
        before = self._get(key, began)
        call = (
            None
            if key is None or (before and before.value is PASS)
            else self._call(key, scope, request)
        )
        if call is None:
            return False
        load = await self._cache.fetch(call)
        now, error, entry = self._now(), load.error, load.entry
        request.queued += now - began
        if isinstance(error, _Outdated) and self._keys.borrows:
            return False  # The load may have used this caller's session.
        if isinstance(error, _Outdated) or (
            known is not self._keys.known and self._keys.of(scope, used=True) != key
        ):
            return await self.load(request, checked, scope, receive, send)
        forward = b"dbguard; fwd=" + (b"uri-miss" if before is None else b"stale")
        headers = [(b"cache-status", forward)]
        if entry is not None:
            if entry.value is PASS:
                return False
            headers = [
                (b"cache-status", forward + (b"; stored" if load.call is call else b"; collapsed"))
            ]
            self._route.count("loaded" if load.ran else "hit")
            await _send(
                entry.value.plus(headers if load.ran else _replayed(entry, now)), scope, send
            )
        elif (stale := self._get(key, now)) and not stale.miss:
            await self._send_copy(stale, now, scope, send)
        elif isinstance(error, Degraded):
            self._route.count(error.how)
            await _send(_degraded(error.value, error.how).plus(headers), scope, send)
        elif isinstance(error, Overloaded):
            await self._route.degrade(
                scope, receive, send, error, checked or self._open_to_all, headers
            )
        else:
            return False
        return True

    async def warm(self, request: RequestContext, scope: Scope) -> None:
        """Replace the page, or raise and leave the old one."""
        key, name = self._keys.of(scope), self._route.name
        if key is None or (call := self._call(key, scope, request)) is None:
            raise ValueError(
                f"this request to {name} is too long to be cached, or not for everyone"
            )
        call.loader = partial(self._fetch, self._keys.known, key, scope, request, request.parent)
        try:
            await self._cache.replace(call)
        except _Outdated:
            await self.warm(request, scope)
        except (Unshareable, Broken) as failure:
            raise RuntimeError(f"{name} was not warmed because {failure}") from failure.__cause__
        except Overloaded as refusal:
            raise copy_of(refusal) from None

    def encode(self, value: Page) -> bytes:
        return value.encode()

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        self._keys.learn((page := Page.decode(payload)).vary)
        return _loaded(page)

    def _call(self, key: Key, scope: Scope, request: RequestContext) -> Call | None:
        _, _, path, raw_path, query, inputs = key
        size, route = len(path) + len(raw_path or b"") + len(query) + size_of(inputs), self._route
        if size > LONGEST_KEY:
            return None
        scope = {**scope, "state": {**scope.get("state", {})}}  # The load may outlast its caller.
        borrows = self._keys.borrows or (request.connected and self._permits(request.owner))
        return Call(
            self._source,
            key,
            f"{route.name}\n{key!a}",
            size,
            self._tags.fill(route.values(scope) if self._tags.all else {}),
            partial(self._fetch_or_pass, self._keys.known, key, scope, request),
            self,
            None if borrows else copy_context(),
        )

    async def _fetch_or_pass(
        self, known: Known, key: Key, scope: Scope, request: RequestContext
    ) -> Loaded:
        try:
            return await self._fetch(known, key, scope, request, None)
        except Unshareable as verdict:
            self._route.log.problem(f"a response was not cached because {verdict}")
            return _loaded(PASS)
        except Broken as failure:
            self._route.log.problem(f"a load failed because {failure}", failure.__cause__)
            raise

    async def _fetch(
        self,
        known: Known,
        key: Key,
        scope: Scope,
        request: RequestContext,
        warmer: RequestContext | None,
    ) -> Loaded:
        route, keys, inputs = self._route, self._keys, key[-1]
        keys.note_load(key)
        held = self._permits(request.owner)
        reads = Reads(scope, [pair for pair in inputs if b":" not in pair[0]])
        load = PageLoad(route, for_refresh(warmer, route.state), reads.scope, reads.names)
        load.join(warmer.job if warmer else None, route.state.deadline)
        load.running.add_done_callback(lambda _: self._note_end(load))
        result: Page | Exception
        try:
            result = await load.page()
        except (Unshareable, Broken, Overloaded) as error:
            result = error
        if not isinstance(result, Unshareable):
            keys.learn(load.vary)
        keys.learn(frozenset(reads.names))
        if keys.of(scope, used=True) != key:
            raise Unshareable("it changes what it reads") if keys.known is known else _Outdated
        if reads.everything:
            raise Unshareable(
                f"it goes through every {reads.everything} of the request, rather than ask by name"
            )
        if any(permit.borrowed for permit in held):
            raise Unshareable("it uses a connection on which middleware may have set anything")
        self._open_to_all |= load.checked and all(b":" not in name for name, _ in inputs)
        if isinstance(result, Exception):
            raise result
        return _loaded(result)

    def _note_end(self, load: PageLoad) -> None:
        """A connection that outlasts the endpoint is one that middleware is to close."""
        self._keys.borrows |= not self._route.direct and bool(self._permits(load.owner))

    def _send_copy(self, entry: Entry, now: float, scope: Scope, send: Send) -> Awaitable[None]:
        fresh = now < entry.fresh_until
        self._route.count("hit" if fresh else "stale")
        page = entry.value if fresh else _degraded(entry.value, "stale")
        return _send(page.plus(_replayed(entry, now)), scope, send)


def _loaded(page: Page) -> Loaded:
    return Loaded(page, page.size, miss=page is PASS or page.status in MISSES)


def _send(page: Page, scope: Scope, send: Send) -> Awaitable[None]:
    for name, value in scope["headers"]:
        if name == b"if-none-match" and page.known_to(value):
            page = page.not_modified()
    body = b"" if scope["method"] == "HEAD" else page.body
    return send_whole(send, page.status, page.headers.copy(), body)


def _replayed(entry: Entry, now: float) -> Headers:
    status = b"dbguard; hit; ttl=%d" % ((entry.fresh_until - now) // 1)
    return [(b"cache-status", status), (b"age", b"%d" % (now - entry.created))]


def _degraded(page: Page, how: str) -> Page:
    return Page(page.status, marked(page.headers, how), page.body, None, page.vary)
