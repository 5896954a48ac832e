"""Invalidates tags in this worker and all others, and again when the caller's write commits."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from dbguard._admission.permit import Permit
from dbguard._cache.memory import Memory
from dbguard._cache.shared_entries import keys_to_delete
from dbguard._core import tasks
from dbguard._core.context import current
from dbguard._core.waiting import Parker
from dbguard._shared.reply import Reply
from dbguard._shared.store import EVERY_TAG, INVALIDATE, Store

MOST_REPEATED = 10_000
"""The most tags that are remembered for a caller outside a transaction, which may never commit."""
TAGS_PER_RECORD = 100


class Receipt(NamedTuple):
    store: Store
    appended: Reply[int]

    async def wait(self, parker: Parker) -> bool:
        """Wait briefly until all healthy workers have the invalidation. False if it is unsent."""
        return await self.store.heard(self.appended, parker)


class Invalidations:
    def __init__(
        self,
        store: Store,
        memory: Memory,
        clock: Callable[[], float],
        held: Callable[[], list[Permit]],
        follow_commits: Callable[[], None],
    ) -> None:
        """`held` returns the connections of the running code."""
        self._store, self._memory, self._clock = store, memory, clock
        self._held, self._follow_commits = held, follow_commits
        store.listeners[INVALIDATE].append(self._receive)
        store.on_gap = self._missed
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
        self._follow_commits()  # Even a guard that is off must see the commit that may follow.
        # Publish first. Otherwise a load could fetch the old copy back from the store in between.
        for start in range(0, max(1, len(tags)), TAGS_PER_RECORD):
            some = tags[start : start + TAGS_PER_RECORD]
            appended = self._store.append(INVALIDATE, " ".join(some), keys_to_delete(some))
        self._memory.invalidate(tags, self._clock())
        return Receipt(self._store, appended)

    def knows(self, tag: str) -> bool:
        """Whether an entry in this worker or in the shared store has the tag. This blocks."""
        return self._memory.has_tag(tag) or any(self._store.get(f"tag:{tag}").wait() or ())

    def _receive(self, tags: list[str]) -> None:
        self._memory.invalidate(tags, self._clock())
        if EVERY_TAG in tags:
            self._missed()

    def _missed(self) -> None:
        self._memory.deaf = self._store.deaf
        self._memory.distrust(self._clock())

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
