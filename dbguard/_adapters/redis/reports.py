"""Asks every worker for its snapshot. Nothing is sent while nobody asks."""

import contextlib
import threading
import time
from collections.abc import Callable

from dbguard._adapters.redis.store import RedisStore

ANSWERED_WITHIN = 1.0
"""Seconds after which a worker is left out, so that a stuck one does not hold up the page."""
STILL_GOOD = 250
"""A report this many milliseconds older than the request counts too, because a worker that is
writing one ignores the next request."""


class RedisReports:
    """Implements `Reports`."""

    def __init__(self, store: RedisStore, own: Callable[[], bytes]) -> None:
        self._store = store
        self._own = own
        self.after_fork()
        store.listeners.append(("report", lambda _: self._start_answer()))

    def after_fork(self) -> None:
        self._answering = threading.Lock()

    def answer(self) -> None:
        """Do nothing, since requests arrive through the stream of events."""

    def close(self) -> None:
        """Do nothing, since the store takes the worker off the list."""

    def of_others(self) -> tuple[list[bytes], int]:
        store, ends = self._store, time.monotonic() + ANSWERED_WITHIN
        asked = store.connection.send(store.script("ask", store.worker)).wait()
        others: list[bytes] = []
        while asked is not None and time.monotonic() < ends:
            since = ("ZRANGEBYSCORE", f"{store.prefix}reporters", asked - STILL_GOOD, "+inf")
            alive = store.send("ZCARD", f"{store.prefix}workers")
            found = store.ask(*since) or ()
            others = [worker for worker in found if worker != store.worker.encode()]
            if len(others) + 1 >= (alive.wait() or 0):
                break
            time.sleep(0.02)
        prefix = f"{store.prefix}report:".encode()
        fetches = [store.send("GET", prefix + worker) for worker in others]
        return [report for fetch in fetches if (report := fetch.wait())], store.workers

    def _start_answer(self) -> None:
        # Use a new thread, since the one that reads the events has invalidations to pass on.
        if self._answering.acquire(blocking=False):
            try:
                threading.Thread(target=self._answer, name="dbguard-report", daemon=True).start()
            except RuntimeError:
                self._answering.release()

    def _answer(self) -> None:
        store = self._store
        with contextlib.suppress(Exception):  # The asker will show this worker as missing.
            store.connection.send(store.script("report", store.worker, self._own()))
        self._answering.release()
