"""One run of a cached function, on behalf of everyone who waits for it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException

from dbguard._cache.entry import MISSES, OUTAGES, Loaded
from dbguard._cache.functions.codec import PASS, Live, Results
from dbguard._cache.keys import NOT_IN_CONTEXT, Uncacheable, check_tags
from dbguard._cache.source import Degraded, NotForOthers, Outage
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.tasks import current_task


class FunctionLoad:
    """Runs the function. If the result cannot be shared, `own` gives it to the first caller."""

    def __init__(
        self,
        invoke: Callable[[], Awaitable[Any]],
        request: RequestContext,
        results: Results,
        *,
        uncommitted: Callable[[], bool],
        variables: Callable[[], dict[str, object]],
        report: Callable[[object], None],
        detached: bool,
    ) -> None:
        self.request = request
        self.ran = self.live = False
        request.tags = self._tags = set[str]()
        self._invoke = invoke
        self._results = results
        self._uncommitted, self._variables = uncommitted, variables
        self._report, self._detached = report, detached
        self._result: Any = None
        self._error: HTTPException | None = None

    def own(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._result

    @property
    def degraded(self) -> str | None:
        """How the result was degraded, if it was made without an answer from the database."""
        return self.request.degraded or ("fallback" if self.request.failure else None)

    async def load(self) -> Loaded:
        before = self._variables()
        try:
            await self.run()
            if self._uncommitted():
                raise NotForOthers
            payload = self._payload(before)
        finally:
            if self._detached:
                await self.request.scopes.close()
        if self.degraded:
            raise Degraded(payload, self.degraded)
        return Loaded(
            payload, len(payload), payload == PASS or self._result is None, tuple(self._tags)
        )

    async def run(self) -> None:
        request = self.request
        token, request.task = current.set(request), current_task()
        try:
            self._result = await self._invoke()
        except (Exception, asyncio.CancelledError) as error:
            refused = request.refused_by(error)
            if refused or (
                request.failure and not request.recovered and isinstance(error, HTTPException)
            ):
                raise copy_of(request.failure or Overloaded()) from error
            if isinstance(error, HTTPException) and error.status_code in OUTAGES:
                raise Outage from error
            if not isinstance(error, HTTPException) or error.status_code >= 500:
                raise
            self._error = error
        finally:
            request.take_interruption()
            current.reset(token)
            request.move(None)
            request.task = request.parent = None
        self.ran = True

    def _payload(self, before: dict[str, object]) -> bytes:
        try:
            for name, value in self._variables().items():
                if value is not before.get(name, self):
                    raise Live(f"it sets context:{name} for its caller. {NOT_IN_CONTEXT}")
            check_tags(self._tags)
            if self._error is None:
                return self._results.dump(self._result)
            if self._error.status_code in MISSES:
                return self._results.dump_miss(self._error)
        except Uncacheable as reason:
            self.live = isinstance(reason, Live)
            self._report(reason)
        # Storing PASS replaces the old copy, which must not be served in place of a 403, say.
        return PASS
