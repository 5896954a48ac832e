"""Invalidates tags in this worker and all others, and again when the caller's write commits."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from dbguard._admission.permit import Permit
from dbguard._cache.store import Store
from dbguard._core import tasks
from dbguard._core.context import current
from dbguard._core.waiting import Parker

MOST_REPEATED = 10_000
"""The most tags that are remembered for a caller outside a transaction, which may never commit."""


class Receipt(Protocol):
    async def wait(self, parker: Parker) -> bool:
        """Wait briefly until all healthy workers have the invalidation. False if it is unsent."""


class Invalidations:
    def __init__(
        self,
        store: Store,
        clock: Callable[[], float],
        held: Callable[[], list[Permit]],
        publish: Callable[[tuple[str, ...]], Receipt],
    ) -> None:
        """`held` returns the connections of the running code."""
        self._store, self._clock, self._held, self._publish = store, clock, held, publish
        self._repeated = weakref.WeakKeyDictionary[Any, OrderedDict[str, None]]()
        """For each request, task or thread, the tags to invalidate again at its next commit."""

    def invalidate(self, tags: tuple[str, ...], write_may_follow: bool = True) -> Receipt:
        """Invalidate `tags` now, and again at the caller's next commit if it may be writing.

        Until that write commits, a load would only store the old value again.
        """
        if write_may_follow or self._writing():
            repeated = self._repeated.setdefault(_caller(), OrderedDict())
            for tag in tags:
                repeated[tag] = None
                repeated.move_to_end(tag)
            while len(repeated) > MOST_REPEATED and not self._held():
                repeated.popitem(last=False)
        return self._send(tags)

    def committed(self) -> None:
        if self._repeated and (tags := self._repeated.get(caller := _caller())):
            self._send(tuple(tags))
            if not self._writing():
                self._repeated.pop(caller, None)

    def _writing(self) -> bool:
        return any(permit.wrote for permit in self._held())

    def announce(self, tags: tuple[str, ...]) -> Receipt:
        """Invalidate `tags` here and elsewhere, without having any response wait for that."""
        # Publish first. Otherwise a load could fetch the old copy back from Redis in between.
        receipt = self._publish(tags)
        self._store.invalidate(tags, self._clock())
        return receipt

    def _send(self, tags: tuple[str, ...]) -> Receipt:
        receipt, request = self.announce(tags), current.get()
        while request is not None:
            request.receipt, request = receipt, request.parent
        return receipt


def _caller() -> Any:
    request = current.get()
    while request is not None and request.parent is not None:
        request = request.parent
    return request or tasks.running()
