"""Time that passes only when a test skips it, or when nothing else can run.

Each thread says when it blocks and what for. Once all of them are blocked, time goes straight to
the end of the earliest timed sleep. A thread that computes, or that blocks in any other way (in
SQLite, in `time.sleep`, on a plain lock), is busy, and time stands still for it.

Virtual: the guard's clock, the timers of every event loop, `ThreadParker`, and the timeouts of
the `threading` waits that dbguard makes. A test's own `event.wait(60)` stays a real safety net.
"""

import asyncio
import contextlib
import functools
import math
import os
import queue
import selectors
import sys
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from anyio._backends import _asyncio as anyio_asyncio

from dbguard._core.waiting import ThreadParker

TICK = 1e-7
"""Added by each reading, so that of two events the later has the later time."""
RECHECK_EVERY = 0.01
"""In real seconds. A thread that ends does not say so, and it may have been the last busy one."""


class Sleeper(NamedTuple):
    woken: Callable[[], bool]
    due: float
    interrupt: Callable[[], None]


class VirtualTime:
    def __init__(self):
        self.elapsed = time.monotonic()
        """The time without what was skipped."""
        self.skipped = 0.0
        self._unwatched = set(threading.enumerate()) - {threading.current_thread()}
        self._ended = False
        self._forget_sleepers()

    def _forget_sleepers(self):
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._sleepers = {}

    def read(self):
        """`elapsed`, later at each call."""
        self.elapsed += TICK
        return self.elapsed

    def now(self):
        return self.elapsed + self.skipped

    def skip(self, seconds):
        with self._lock:
            self.skipped += seconds
            self._interrupt_those_due()

    def sleep(self, seconds, woken, block, interrupt):
        """Until `woken()`, or for `seconds`, which may be infinite.

        `block(limit)` really blocks for up to `limit` seconds, or without a limit for None. It
        must return once `woken()` is true or `interrupt()` has been called.
        """
        if self._pid != os.getpid():
            self._forget_sleepers()
        thread = threading.current_thread()
        with self._lock:
            due = self.now() + seconds
            self._sleepers[thread] = Sleeper(woken, due, interrupt)
        try:
            while not woken() and not (self._ended and due < math.inf):
                self._advance_if_idle()
                if self.now() >= due:
                    return
                block(RECHECK_EVERY if due < math.inf else None)
        finally:
            with self._lock:
                self._sleepers.pop(thread, None)

    def _advance_if_idle(self):
        # No sleeper can leave while the lock is held, so none can wake another meanwhile.
        with self._lock:
            threads = set(threading.enumerate()) - self._unwatched
            if not threads <= self._sleepers.keys():
                return
            sleepers = [self._sleepers[thread] for thread in threads]
            due = min((sleeper.due for sleeper in sleepers), default=math.inf)
            if self.now() < due < math.inf and not any(sleeper.woken() for sleeper in sleepers):
                self.elapsed = due - self.skipped + TICK
                self._interrupt_those_due()

    def _interrupt_those_due(self):
        for thread, sleeper in list(self._sleepers.items()):
            if sleeper.due <= self.now() and thread is not threading.current_thread():
                sleeper.interrupt()

    @contextlib.contextmanager
    def installed(self):
        """Applies to the loops, parkers and thread pools that are made meanwhile."""
        make_loop, make_parker = asyncio.SelectorEventLoop.__init__, ThreadParker.__init__
        join = threading.Thread.join

        def make_virtual_loop(loop):
            make_loop(loop, WatchedSelector(self))

        def make_virtual_parker(parker):
            make_parker(parker)
            parker._asleep = WatchedLock(self)
            parker._asleep.acquire()

        def watched_join(thread, timeout=None):
            if timeout is not None or not thread.is_alive():
                return join(thread, timeout)
            self.sleep(
                math.inf,
                woken=lambda: thread not in threading.enumerate(),
                block=functools.partial(join, thread),
                interrupt=lambda: None,
            )
            return join(thread)

        with pytest.MonkeyPatch.context() as patch, _own_anyio_workers(patch):
            patch.setattr(asyncio.BaseEventLoop, "time", lambda _: self.now())
            patch.setattr(asyncio.SelectorEventLoop, "__init__", make_virtual_loop)
            patch.setattr(ThreadParker, "__init__", make_virtual_parker)
            patch.setattr(threading.Thread, "join", watched_join)
            # Events, semaphores, barriers, queues and futures all sleep on a lock from here.
            patch.setattr(threading, "_allocate_lock", functools.partial(WatchedLock, self))
            # Idle workers wait on a SimpleQueue, which is written in C and so cannot be watched.
            watched_queues = SimpleNamespace(SimpleQueue=queue.Queue, Empty=queue.Empty)
            patch.setattr("concurrent.futures.thread.queue", watched_queues)
            patch.setattr("aiosqlite.core.SimpleQueue", queue.Queue)
            try:
                yield self
            finally:
                self._ended = True


@contextlib.contextmanager
def _own_anyio_workers(patch):
    """Newer versions of anyio keep their workers from test to test, and those are not watched."""
    if not hasattr(anyio_asyncio, "WorkerThreadPool"):
        yield
        return
    patch.setattr(anyio_asyncio, "_threadpool", workers := anyio_asyncio.WorkerThreadPool())
    try:
        yield
    finally:
        workers.shutdown()


class WatchedLock:
    """A lock on which one thread sleeps until another releases it."""

    def __init__(self, virtual_time):
        self._time = virtual_time
        self._held = False
        self._blocker = threading.Lock()
        self._blocker.acquire()

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *_):
        self.release()

    def locked(self):
        return self._held

    def release(self):
        self._held = False
        self._interrupt()

    def acquire(self, blocking=True, timeout=-1):
        if self._held and blocking:
            if timeout < 0:
                self._sleep(math.inf, math.inf)
            elif _called_by_dbguard():
                self._sleep(timeout, math.inf)
            else:
                self._sleep(math.inf, time.monotonic() + timeout)
        free, self._held = not self._held, True
        return free

    def _sleep(self, virtual_seconds, real_deadline):
        def woken():
            return not self._held or time.monotonic() >= real_deadline

        def block(limit):
            left = max(0, real_deadline - time.monotonic())
            self._blocker.acquire(timeout=min(limit or threading.TIMEOUT_MAX, left))

        self._time.sleep(virtual_seconds, woken, block, self._interrupt)

    def _interrupt(self):
        with contextlib.suppress(RuntimeError):  # It has been interrupted already.
            self._blocker.release()


def _called_by_dbguard():
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")) in (__name__, "threading", "queue"):
        frame = frame.f_back
    return module.startswith("dbguard.")


class WatchedSelector(selectors.SelectSelector):
    """Where an event loop sleeps until its next timer.

    Other threads ask it whether the loop has been woken, so it uses `select`, which has no state.
    """

    def __init__(self, virtual_time):
        super().__init__()
        self._time = virtual_time

    def select(self, timeout=None):
        select = super().select
        if timeout != 0 and len(self.get_map()) > 1:
            # Besides its own wake-up socket it listens to a peer, who may be busy. So it may
            # let no more time pass than really has.
            timeout = RECHECK_EVERY if timeout is None else min(timeout, RECHECK_EVERY)
            if events := select(timeout):
                return events
        if timeout != 0:
            loop = asyncio.get_running_loop()
            self._time.sleep(
                math.inf if timeout is None else timeout,
                woken=lambda: bool(select(0)),
                block=select,
                interrupt=lambda: loop.call_soon_threadsafe(lambda: None),
            )
        return select(0)
