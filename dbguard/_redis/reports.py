"""Asks every worker for its snapshot. Nothing is sent while nobody asks."""

import contextlib
import threading
import time
from collections.abc import Callable

from dbguard._redis.shared import Shared

ANSWERED_WITHIN = 1.0
STILL_GOOD = 250
"""Milliseconds. A worker that is writing one report ignores the next request."""


class Reports:
    def __init__(self, shared: Shared, own: Callable[[], bytes]) -> None:
        self._shared = shared
        self._own = own
        self.after_fork()
        shared.listeners["report"] = lambda _: self._start_answer()

    def after_fork(self) -> None:
        self._answering = threading.Lock()

    def of_others(self) -> list[bytes]:
        shared, ends = self._shared, time.monotonic() + ANSWERED_WITHIN
        asked = shared.link.send(shared.script("ask", shared.worker)).wait()
        others: list[bytes] = []
        while asked is not None and time.monotonic() < ends:
            since = ("ZRANGEBYSCORE", f"{shared.prefix}reporters", asked - STILL_GOOD, "+inf")
            alive = shared.send("ZCARD", f"{shared.prefix}workers")
            found = shared.ask(*since) or ()
            others = [worker for worker in found if worker != shared.worker.encode()]
            if len(others) + 1 >= (alive.wait() or 0):
                break
            time.sleep(0.02)
        prefix = f"{shared.prefix}report:".encode()
        fetches = [shared.send("GET", prefix + worker) for worker in others]
        return [report for fetch in fetches if (report := fetch.wait())]

    def _start_answer(self) -> None:
        # Not on the thread that hears of it, which has invalidations to pass on.
        if self._answering.acquire(blocking=False):
            try:
                threading.Thread(target=self._answer, name="dbguard-report", daemon=True).start()
            except RuntimeError:
                self._answering.release()

    def _answer(self) -> None:
        shared = self._shared
        with contextlib.suppress(Exception):  # The asker says that a worker is missing.
            shared.link.send(shared.script("report", shared.worker, self._own()))
        self._answering.release()
