"""Serves a `Public` route from the cache."""

import copy
import re
from collections.abc import Awaitable
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from starlette.types import Receive, Scope, Send

from dbguard._adapters.asgi import dependencies
from dbguard._adapters.asgi.answers import Headers, marked
from dbguard._adapters.asgi.index import Matcher
from dbguard._adapters.asgi.keys import BODY, Key, Keys, Known
from dbguard._adapters.asgi.loading import Broken, PageLoad
from dbguard._adapters.asgi.page import PASS, Page, bounds, size_of
from dbguard._adapters.asgi.reads import Reads
from dbguard._adapters.asgi.route import Route, send_whole
from dbguard._adapters.asgi.services import Services
from dbguard._admission.lane import Permit
from dbguard._cache import ladder
from dbguard._cache.entry import LONGEST_KEY, MISSES, Entry, Loaded
from dbguard._cache.functions.codec import shape_of
from dbguard._cache.keys import Inputs, Uncacheable, check_tags
from dbguard._cache.source import Call, KeyChanged, Outage, Source
from dbguard._core.context import RequestContext, RouteState, for_refresh
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Public
from dbguard._core.tags import digest
from dbguard._core.values import code_version

BYPASS = (b"cache-status", b"dbguard; fwd=bypass")
_CREDENTIAL_IN_QUERY = re.compile(
    rb"(?:^|&)(?:(?:api|access|auth|secret)[-_]?(?:key|token)|token|secret|password|signature|jwt)=",
    re.IGNORECASE,
)
_LOOKED_UP = "dbguard.looked_up"
"""The key in a scope for the claim of a look-up that was made ahead of the router."""
_CONDITIONS = frozenset({b"if-none-match", b"if-modified-since"})


class _Asked(NamedTuple):
    """A caller's key, with everything that is needed to build it again."""

    key: Key
    known: Known
    scope: Scope
    held: list[Permit]
    inputs: Inputs
    scopes: Any
    own: list[tuple[Page | Exception, dict[str, Any]]]
    """The answer of this caller's own load, and what that load put in the request's state."""


class PublicRoute:
    """Serves one `Public` route from the cache. It is also the `Codec` of the route's pages."""

    def __init__(self, route: Route, public: Public, services: Services) -> None:
        endpoint = route.endpoint
        public.tags.check(route.parameters, route.name)
        if (credential := dependencies.credential(endpoint)) is not None:
            raise ValueError(
                f"{route.name} cannot be Public: it uses {credential}, and a Public hit skips "
                "its dependencies. Cache per-user data behind it, with guard.cached."
            )
        self._route, self._cache, self._tags = route, services.cache, public.tags
        self._databases, self._ignored = services.keys.databases, services.keys.ignored
        version = (
            code_version(dependencies.calls(endpoint, "GET")) + digest(shape_of(endpoint.model))[:8]
        )
        self.source = Source(route.state.lane, public.ttl, public.stale, version.encode())
        self._cache.sources.add(self.source)
        self._keys = Keys(endpoint, public.vary, self.source, services)
        self._now, self._get = self._cache.clock, self._cache.store.get
        self._matcher = Matcher(endpoint)
        self.shared = self._cache.remote is not None
        self.written_to = False
        """Its URLs also take unsafe requests, which invalidate their pages."""
        self._open_to_all = False
        """True once a load with no input from its caller has passed the route's checks."""

    def replay(
        self, scope: Scope, send: Send, request: RequestContext | None = None
    ) -> Awaitable[None] | None:
        """Return an awaitable that sends the fresh page, or the stale one if no load could run.

        `request` is None before the scope has been routed, and no refresh can be started then.
        """
        key = self._keys.of(scope, None if request is None else self._held(request))
        now = self._now()
        entry = self._get(key, now)
        if entry is None:
            return None
        if now >= entry.replay_until or now >= entry.fresh_until:
            if entry.value is PASS:
                return None
            if now >= entry.fresh_until:
                if not self._route.state.sure_to_refuse():
                    return None
                self._cache.wanted(self.source, key, now)
                return self._send_copy("stale", entry, scope, send)
            if request is None and now >= entry.refresh_at:
                return None
            if (
                entry.hit(now)
                and request
                and (call := self._call(scope, request))
                and call.context is not None
            ):
                call.refresh = True
                self._cache.refresh(call)
            changes_in = min((entry.fresh_until - now) % 1, 1 - (now - entry.created) % 1)
            entry.replay, self.source.has_hit = entry.value.plus(_replayed(entry, now)), True
            entry.replay_until = min(now + changes_in, entry.refresh_at)
        self._route.count("hit")
        return _send(entry.replay, scope, send)

    async def replay_shared(self, scope: Scope, send: Send) -> bool:
        """Send the fresh page that Redis has, if any, before the scope has been routed."""
        known, key, now = self._keys.known, self._keys.of(scope, None), self._now()
        if key is None or ((kept := self._get(key, now)) is not None and now < kept.fresh_until):
            return False
        try:
            call = self._look_up_call(key, self._tags.all and self._matcher.parameters(scope))
        except Exception:  # It will be raised again where the app's handlers can see it.
            return False
        if call is None:
            return False
        entry = await self._cache.look_up(call)
        if entry is None:
            scope[_LOOKED_UP] = call.claim
        if entry is None or known is not self._keys.known:
            return False
        await self._send_copy("hit", entry, scope, send)
        return True

    async def without_load(self, request: RequestContext, scope: Scope, send: Send) -> bool:
        """Answer with whatever copy there is, in this worker or in Redis."""
        known = None
        while known is not self._keys.known:
            known = self._keys.known
            if (call := self._call(scope, request)) is None:
                return False
            if self._get(call.key, self._now()) is None:
                await self._cache.look_up(call)
        if (
            call is None
            or (kept := ladder.kept_copy(self._cache, call.key)) is None
            or not kept.entry
        ):
            return False
        await self._send_copy(kept.how, kept.entry, scope, send)
        return True

    async def load(
        self, request: RequestContext, checked: bool, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """Answer the request by a load, or return False to have it go to the endpoint."""
        earlier = scope.pop(_LOOKED_UP, None)
        route, began, asked = self._route, self._now(), self._ask(scope, request)
        if asked is None or (call := self._call(scope, request, asked)) is None:
            return False
        forward = b"dbguard; fwd=" + (b"stale" if self._get(call.key, began) else b"uri-miss")
        if earlier is not None and (earlier.key, earlier.tags) == (call.claim.key, call.tags):
            call.claim, found = earlier, None
        else:
            found = await self._cache.look_up(call)
        outcome = ladder.Outcome("hit", found) if found else await self._resolve(call, asked)
        how, entry, error, load = outcome
        request.queued += self._now() - began
        if isinstance(error, KeyChanged) or (
            asked.known is not self._keys.known and self._changed(asked)
        ):
            return await self.load(request, checked, scope, receive, send)
        if how == "loaded" and entry is not None and load is not None:
            route.count(how)
            forward += b"; stored" if load.call is call else b"; collapsed"
            await _send(entry.value.plus([(b"cache-status", forward)]), scope, send)
        elif how in ("hit", "stale") and entry is not None:
            await self._send_copy(how, entry, scope, send)
        elif how == "degraded":
            route.count(error.how)
            await _send(
                _degraded(error.value, error.how).plus([(b"cache-status", forward)]), scope, send
            )
        elif how == "refused":
            await route.degrade(
                scope,
                receive,
                send,
                error,
                (checked or self._open_to_all) and not route.reads_credential,
                [(b"cache-status", forward)],
            )
        elif asked.own:
            await self._hand_over(*asked.own[0], scope, send)
        else:
            return False
        return True

    async def _resolve(self, call: Call, asked: _Asked) -> ladder.Outcome:
        route = self._route
        existence = None if self._get(call.key, self._now()) else route.existence
        doubts = (
            existence.doubts(route.values(asked.scope.get("path_params", {}))) if existence else []
        )
        if doubts:
            call.unknown_keys = route.state.unknown_keys
            call.loader = partial(self._fetch_or_pass, asked, call.unknown_keys)
        return await ladder.resolve(self._cache, call, doubts)

    async def _hand_over(
        self, answer: Page | Exception, state: dict[str, Any], scope: Scope, send: Send
    ) -> None:
        """Give the caller its own load's answer, so that the endpoint does not run twice."""
        scope.setdefault("state", {}).update(state)
        self._route.count("failed" if isinstance(answer, Exception) else "served")
        if isinstance(answer, Exception):
            raise answer
        await _send(answer.plus([BYPASS]), scope, send)

    async def warm(self, request: RequestContext, scope: Scope) -> None:
        """Replace the page, or raise and leave the old one."""
        asked, name = self._ask(scope, request), self._route.name
        if asked is None or (call := self._call(scope, request, asked)) is None:
            raise ValueError(
                f"this request to {name} is too long to be cached, or not for everyone"
            )
        call.loader = partial(self._fetch, asked, self._route.state, request.parent)
        try:
            await self._cache.replace(call)
        except KeyChanged:
            await self.warm(request, scope)
        except (Uncacheable, Broken, Outage) as failure:
            raise RuntimeError(f"{name} was not warmed because {failure}") from failure.__cause__
        except Overloaded as refusal:
            raise copy_of(refusal) from None

    def encode(self, value: Page) -> bytes:
        return value.encode()

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        self._keys.learn((page := Page.decode(payload)).vary)
        return _loaded(page)

    def _held(self, request: RequestContext) -> list[Permit]:
        return self._databases.held(request.owner) if request.checkouts else []

    def _ask(self, scope: Scope, request: RequestContext) -> _Asked | None:
        scope = {**scope, "state": {**scope.get("state", {})}}  # A load may outlast its caller.
        known, held, inputs = self._keys.known, self._held(request), Inputs(self._databases)
        key = self._keys.of(scope, held, inputs)
        # Copy the permits, since the load may change their connections' settings.
        return key and _Asked(
            key, known, scope, list(map(copy.copy, held)), inputs, self._databases.new_scopes(), []
        )

    def _changed(self, asked: _Asked) -> bool:
        return self._keys.of(asked.scope, asked.held, asked.inputs) != asked.key

    def _look_up_call(self, key: Key, parameters: Any) -> Call | None:
        *_, path, raw_path, query, inputs = key
        size, route = len(path) + len(raw_path or b"") + len(query) + size_of(inputs), self._route
        if size > LONGEST_KEY or any(name in BODY and value != b"0" for name, value in inputs):
            return None
        if _CREDENTIAL_IN_QUERY.search(query):  # A credential may be revoked at any time.
            return None
        tags = self._tags.fill(route.values(parameters)) if self._tags.all else ()
        return Call(self.source, key, f"{route.name}\n{key[1:]!a}", size, tags, self)

    def _call(
        self, scope: Scope, request: RequestContext, asked: _Asked | None = None
    ) -> Call | None:
        if (asked := asked or self._ask(scope, request)) is None:
            return None
        if (call := self._look_up_call(asked.key, scope.get("path_params", {}))) is None:
            return None
        call.loader = partial(self._fetch_or_pass, asked, self._route.state)
        if asked.held:
            call.reads_from = min(permit.granted for permit in asked.held)
        elif not asked.inputs.lent:
            call.context = copy_context()
        return call

    async def _fetch_or_pass(self, asked: _Asked, own: RouteState) -> Loaded:
        try:
            return await self._fetch(asked, own, None)
        except Uncacheable as reason:
            self.source.report(reason)
            return _loaded(PASS)
        except Broken as failure:
            self._route.log.problem(f"a load failed because {failure}", failure.__cause__)
            raise

    async def _fetch(self, asked: _Asked, own: RouteState, warmer: RequestContext | None) -> Loaded:
        route, keys, inputs = self._route, self._keys, asked.key[-1]
        self.source.note_inputs(
            (n.decode(), v) for n, v in inputs if n.startswith((b"context:", b"state:"))
        )

        def before_reading(name: bytes) -> None:
            """Add an input to the key, and stop the handler if that changes this caller's key."""
            if name not in asked.known.names:
                keys.learn(frozenset([name]))
                if context.copy().run(self._changed, asked):
                    raise KeyChanged

        context = copy_context()
        reads = Reads(asked.scope, [pair for pair in inputs if b":" not in pair[0]], before_reading)
        load = PageLoad(route, for_refresh(warmer, own), reads.scope, reads.names)
        load.join(warmer.job if warmer else None, route.state.deadline)
        load.scopes, load.first_session = asked.scopes, self._databases.newest_session()
        result: Page | Exception
        try:
            result = await load.page()
        except (Uncacheable, Broken, Outage, Overloaded, KeyChanged) as error:
            result = error
        if not isinstance(result, Uncacheable):
            keys.learn(load.vary)
        if reads.stopped is not None:  # The app may have swallowed the exception.
            raise reads.stopped
        if self._changed(asked):
            raise (
                Uncacheable("it changes what it reads") if keys.known is asked.known else KeyChanged
            )
        lent = [value for value, _ in asked.inputs.lent.values()]
        if not all(
            any(self._databases.same_session(x, each) for x in lent) for each in load.older_sessions
        ):
            raise Uncacheable(
                "it uses a session that dbguard cannot find. Keep that in request.state"
            )
        route.note_reads(reads.names)
        state = dict(dict.items(reads.state))
        if load.own is not None:
            asked.own.append((load.own, state))
        self._open_to_all |= (load.checked or (route.opaque and not route.checks)) and all(
            b":" not in name for name, _ in inputs
        )
        if isinstance(result, Exception):
            raise result
        for name in () if route.direct else state:
            if str(name).casefold() not in self._ignored:
                raise Uncacheable(
                    f"it sets state:{name}, which middleware may read. "
                    "If none does, name it in Guard(ignore_context=)"
                )
        tags = {*(load.tags or ()), *[url_tag(asked.scope["path"])] * self.written_to}
        check_tags(tags)
        return _loaded(result, tuple(tags))

    def _send_copy(self, how: str, entry: Entry, scope: Scope, send: Send) -> Awaitable[None]:
        self._route.count(how)
        page = entry.value if how == "hit" else _degraded(entry.value, how)
        return _send(page.plus(_replayed(entry, self._now())), scope, send)


def url_tag(path: str) -> str:
    return digest(f"\nurl {path}")


def _loaded(page: Page, tags: tuple[str, ...] = ()) -> Loaded:
    return Loaded(
        page, page.size, page is PASS or page.status in MISSES, tags, *bounds(page.headers)
    )


def _send(page: Page, scope: Scope, send: Send) -> Awaitable[None]:
    for name, _ in scope["headers"]:
        if name in _CONDITIONS and page.known_to(scope["headers"]):
            page = page.not_modified()
    body = b"" if scope["method"] == "HEAD" else page.body
    return send_whole(send, page.status, page.headers.copy(), body)


def _replayed(entry: Entry, now: float) -> Headers:
    status = b"dbguard; hit; ttl=%d" % ((entry.fresh_until - now) // 1)
    return [(b"cache-status", status), (b"age", b"%d" % (now - entry.created))]


def _degraded(page: Page, how: str) -> Page:
    return Page(page.status, marked(page.headers, how), page.body, None, page.vary)
