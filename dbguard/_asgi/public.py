"""Serves a `Public` route from the cache."""

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import cached_property
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi.answers import Headers, marked
from dbguard._asgi.frameworks import REQUEST
from dbguard._asgi.inputs import Inputs
from dbguard._asgi.loading import BYPASS, PageLoad
from dbguard._asgi.page import PASS, Page, loaded, size_of, url_tag
from dbguard._asgi.page_keys import BODY, Key, Keys
from dbguard._asgi.responder import Responder
from dbguard._asgi.route import Route
from dbguard._cache.entry import LONGEST_KEY, Entry, Loaded
from dbguard._cache.functions.codec import shape_of
from dbguard._cache.load import Load
from dbguard._cache.source import Call, Source
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Public, Tier
from dbguard._core.settings import NOT_GIVEN
from dbguard._core.tags import digest
from dbguard._core.values import code_version

if TYPE_CHECKING:
    from dbguard._asgi.request import HttpRequest
    from dbguard._asgi.table import Table

MOST_APART = 2000
"""The most loads that may run apart from their requests. Any more run within theirs."""
MOST_SHORTCUTS, LONGEST_SHORTCUT = 20_000, 200
"""How many paths are remembered before that starts afresh, and the most characters of one."""
_SEEN = "dbguard.seen"
"""The key in a scope that says that Redis has been asked already, ahead of the router."""

Shortcuts = dict[tuple[str, str | None], tuple["PublicRoute", tuple[str, ...]]]
"""For a path and a method that have led to a page, its route and its tags."""


class PublicRoute:
    """Serves one `Public` route from the cache. It is also the `Codec` of the route's pages."""

    def __init__(self, route: Route, public: Public, table: "Table") -> None:
        self.table, services, endpoint = table, table.services, route.endpoint
        per = (inputs := Inputs(route)).per(public, services.per)
        public.tags.check(route.parameters, route.name)
        self._route, self._tags, self._databases = route, public.tags, services.databases
        code = code_version([*endpoint.handlers("GET"), *(x.call for x in inputs.dependencies)])
        model = shape_of(getattr(endpoint.route, "response_model", None))
        version = (code + digest(model)[:8]).encode()
        self.source = Source(
            route.state.lane, public.ttl, public.stale, bool(public.tags.all), version
        )
        self.keys = Keys(route, inputs, public.vary, per, self.source, services.databases)
        self.cache = services.cache
        self.cache.sources.add(self.source)
        self._now, self._get = self.cache.clock, self.cache.memory.get
        self.shared = self.cache.shared.remote
        self.declared_per = public.per is not NOT_GIVEN
        """The route itself has said whom its pages are for, whatever reads its requests."""
        self.sees_method = inputs.whole_request
        self.written_to = False
        """Its URLs also take unsafe requests, which invalidate their pages."""

    def replay(
        self, scope: Scope, send: Send, request: "HttpRequest | None" = None
    ) -> Awaitable[None] | None:
        """Return an awaitable that sends the fresh page, or the stale one if no load could run.

        `request` is None before the scope has been routed, and no refresh can be started then.
        """
        key, now = self.keys.of(scope, request is not None), self._now()
        if request is not None and self._is_direct:
            self._remember(scope)
        entry = self._get(key, now)
        if entry is None or (request is None and now >= self.table.check_at):
            return None
        if now >= entry.replay_until or now >= entry.fresh_until:
            if entry.value is PASS:
                return None
            if now >= entry.fresh_until:
                if not (self._route.state.is_shut() and self.cache.copy_of(key)):
                    return None
                self.source.wanted.append((now, hash(key)))
                return self.send_copy(entry, scope, send)
            if request is None and now >= entry.refresh_at:
                return None
            if entry.hit(now) and request is not None and self._may_run_apart():
                self.cache.spawn(self._refresh(request.for_load(scope), {**scope}), copy_context())
            changes_in = min((entry.fresh_until - now) % 1, 1 - (now - entry.created) % 1)
            entry.replay = entry.value.plus(_replayed(entry, now))
            entry.replay_until = min(now + changes_in, entry.refresh_at)
        if request is None:
            self._route.count("hit")
        else:
            request.outcome = "hit"
        return entry.replay.send(scope, send)  # type: ignore[no-any-return]

    async def replay_shared(self, tags: tuple[str, ...], scope: Scope, send: Send) -> bool:
        """Send the fresh page that Redis has, if any, before the scope has been routed."""
        headers, key, now = self.keys.headers, self.keys.of(scope, False), self._now()
        if (kept := self._get(key, now)) is not None and now < kept.fresh_until:
            return False
        if (call := self._look_up_call(key, tags)) is None:
            return False
        entry, scope[_SEEN] = await self.cache.look_up(call), True
        if entry is None or headers is not self.keys.headers:
            return False
        await self._send_entry("hit", entry, scope, send)
        return True

    async def without_load(self, scope: Scope, send: Send) -> bool:
        """Answer with whatever copy there is, in this worker or in Redis."""
        if (call := self._call(scope)) is not None and self.cache.copy_of(call.key) is None:
            await self.cache.look_up(call)
        if (copy := self.cache.copy_of(self.keys.of(scope))) is not None:
            await self.send_copy(copy, scope, send)
        return copy is not None

    async def serve(
        self, request: "HttpRequest", app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer a request that has found no fresh page in this worker."""
        # The endpoint may since have been included again, and there behind a sign-in.
        outdated = self.table.site.latest(self.table) is not self.table
        call = None if outdated else self._call(scope, request)
        # What middleware has written may yet be rolled back, so nobody else may see it.
        if call is None or self._databases.has_changes():
            return await Responder(request, _bypassing(send)).run(app, scope, receive)
        began, forward, headers = self._now(), self.forward_status(call), self.keys.headers
        try:
            found = await self._find(call, request, scope)
        except Overloaded as refusal:
            return await self.degrade(call, scope, receive, send, refusal)
        finally:
            request.queued += self._now() - began
        if headers is not self.keys.headers and not call.unchanged():  # A `Vary` has changed it.
            if isinstance(found, Load):
                found.end(ran=False)
            return await self.serve(request, app, scope, receive, send)
        if isinstance(found, Entry) and found.created < began:
            return await self._send_entry("hit", found, scope, send)
        if isinstance(found, Entry):
            request.outcome = "loaded"
            collapsed = found.value.plus([(b"cache-status", forward + b"; collapsed")])
            return await collapsed.send(scope, send)  # type: ignore[no-any-return]
        if self._may_run_apart():
            load = PageLoad(self, request.for_load(scope), found, send)
            return await load.run_apart(request, scope, receive)
        return await PageLoad(self, request, found, send).run(scope, receive)

    async def warm(self, new_request: Callable[[], "HttpRequest"], scope: Scope) -> None:
        """Replace the page, or raise and leave the old one."""
        name = self._route.name
        if (call := self._call(scope, request := new_request())) is None:
            raise ValueError(f"this request to {name} is too long to be cached, or its per= failed")
        call.has_substitute, headers = False, self.keys.headers
        page_load = PageLoad(self, request, load := await self.cache.replacement(call), None)
        try:
            await page_load.run_alone(scope, None)
        except Exception as error:
            if not load.entry and not load.refusal:
                raise RuntimeError(f"{name} was not warmed because of an exception") from error
        if load.refusal is not None:
            raise load.refusal
        if load.entry is None and headers is not self.keys.headers:
            await self.warm(new_request, scope)
        elif load.entry is None:
            raise RuntimeError(f"{name} was not warmed because {page_load.objection}")

    async def degrade(
        self, call: Call, scope: Scope, receive: Receive, send: Send, refusal: Overloaded
    ) -> None:
        """Answer for a load that was refused: with a copy, else the fallback, else a 503."""
        if (request := scope.get(REQUEST)) is not None:
            request.why = copy_of(refusal)
        if (copy := self.cache.copy_of(self.keys.of(scope))) is not None:
            return await self.send_copy(copy, scope, send)
        headers = [(b"cache-status", self.forward_status(call))]
        return await self._route.refuse(scope, receive, send, refusal, headers)

    def send_copy(self, entry: Entry, scope: Scope, send: Send) -> Awaitable[None]:
        how = "hit" if self._now() < entry.fresh_until else "stale"
        return self._send_entry(how, entry, scope, send)

    def forward_status(self, call: Call) -> bytes:
        """The `Cache-Status` of a request that the cache cannot answer."""
        return b"dbguard; fwd=" + (b"stale" if self._get(call.key, self._now()) else b"uri-miss")

    def url_tags(self, path: str) -> list[str]:
        return [url_tag(path)] if self.written_to else []

    def encode(self, value: Page) -> bytes:
        return value.encode()

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        self.keys.add_headers((page := Page.decode(payload)).vary)
        return loaded(page)

    def _send_entry(self, how: str, entry: Entry, scope: Scope, send: Send) -> Awaitable[None]:
        page: Page = entry.value
        if how == "stale":
            page = Page(page.status, marked(page.headers, how), page.body)
        self._route.note_answer(scope, how)
        return page.plus(_replayed(entry, self._now())).send(scope, send)

    async def _find(self, call: Call, request: "HttpRequest", scope: Scope) -> Entry | Load:
        if not scope.pop(_SEEN, False) and (entry := await self.cache.look_up(call)) is not None:
            return entry
        # The look-up may have brought a stale copy.
        call.has_substitute |= self.cache.copy_of(call.key) is not None
        if call.priority is Tier.PROTECTED and request.route_state.is_shut():
            raise Overloaded(f"{request.lane.name} met an open breaker.", "breaker")
        return await self.cache.find(call)

    @cached_property
    def _is_direct(self) -> bool:
        # A mounted app has built its middleware only by the time of its first request.
        return self.table.is_direct(self._route)

    def _remember(self, scope: Scope) -> None:
        """Let later requests for this path look for their page before they are routed."""
        shortcuts, path = self.table.shortcuts, scope["path"]
        if len(shortcuts) >= MOST_SHORTCUTS:
            shortcuts.clear()
        if len(path) <= LONGEST_SHORTCUT:
            shortcuts[path, scope["method"]] = self, self._tags_of(scope)

    def _tags_of(self, scope: Scope) -> tuple[str, ...]:
        parameters = scope.get("path_params", {})
        return self._tags.fill(self._route.values(parameters)) if self._tags.all else ()

    def _may_run_apart(self) -> bool:
        """Whether a load may outlast its request. Middleware may close what the load is using."""
        return not self._route.middleware and len(self.cache.tasks) < MOST_APART

    async def _refresh(self, request: "HttpRequest", scope: Scope) -> None:
        """Load a popular page again before it expires, so that nobody has to wait for it then."""
        if (call := self._call(scope, request)) is not None:
            call.refresh = True
            with contextlib.suppress(Overloaded):
                if isinstance(found := await self.cache.find(call), Load):
                    await PageLoad(self, request, found, None).run_quietly(scope, None)

    def _look_up_call(self, key: Key | None, tags: tuple[str, ...]) -> Call | None:
        if key is None:
            return None
        *_, path, raw_path, query, inputs = key
        size, route = len(path) + len(raw_path or b"") + len(query) + size_of(inputs), self._route
        if size > LONGEST_KEY or any(name in BODY and value != b"0" for name, value in inputs):
            return None
        return Call(self.source, key, f"{route.name}\n{key[1:]!a}", size, tags, self)

    def _call(self, scope: Scope, request: "HttpRequest | None" = None) -> Call | None:
        """A call for the routed `scope`. With a `request`, it is ready for a load."""
        call = self._look_up_call(key := self.keys.of(scope), self._tags_of(scope))
        if call is not None and request is not None:
            call.unchanged = lambda: self.keys.of(scope) == key
            call.has_substitute = bool(self._route.fallback or self.cache.copy_of(key))
            call.priority = Tier.PROTECTED if request.refusable else Tier.CRITICAL
            call.capped = request.route_state is self._route.state
            call.reads_from = self._databases.reads_from()
        return call


def _replayed(entry: Entry, now: float) -> Headers:
    status = b"dbguard; hit; ttl=%d" % ((entry.fresh_until - now) // 1)
    return [(b"cache-status", status), (b"age", b"%d" % (now - entry.created))]


def _bypassing(send: Send) -> Send:
    async def send_marked(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), BYPASS]}
        await send(message)

    return send_marked
