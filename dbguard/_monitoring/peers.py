"""Posts this worker's report for the others, and reads theirs. Its methods may block briefly."""

import math
import secrets
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from dbguard._monitoring.report import Report
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Snapshot
from dbguard._shared.store import Store

REPORTS, SNAPSHOTS, ASK = "reports", "snapshots", "snapshot"
CALM_EVERY = 2.0
"""Seconds between the reports of a worker that has nothing to say but that it is alive."""
READS = 200
"""The most reports that a worker reads in a second. A larger fleet exchanges them less often."""
ANSWERED_WITHIN, POLL = 1.0, 0.025
"""Seconds after which a snapshot leaves a stuck worker out, and between checks for the answers."""


class Peers:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        store.listeners[ASK].append(lambda words: self._asked.extend(words))
        self.after_fork()

    def after_fork(self) -> None:
        self._asked: deque[str] = deque(maxlen=16)
        self._answered: list[str] = []
        self._heard: dict[str, tuple[Report, float]] = {}
        """The others' reports, and when each expires."""
        self._posted_at, self._was_news = -math.inf, False

    @property
    def others(self) -> list[Report]:
        now = self._clock()
        return [report for report, expires in self._heard.values() if expires > now]

    def exchange(self, own: Report, snapshot: Callable[[], Snapshot]) -> None:
        """Post `own` if that is due, along with a snapshot if another worker has asked for one."""
        store, now = self._store, self._clock()
        store.catch_up()
        if asked := (requests := list(self._asked)) != self._answered:
            self._answered = requests
            store.post(SNAPSHOTS, {store.worker: dump(snapshot())}, 2 * ANSWERED_WITHIN)
        # A calm worker's slow work may explain another's trouble.
        views = [x for x in own.views if x.recent or any(w.slow for w in x.works)]
        news = bool(views) or (own.verdict is not None and own.verdict.is_trouble)
        every = max(len(self._heard) / READS, 0 if news else CALM_EVERY)
        if asked or now - self._posted_at >= every or (self._was_news and not news):
            self._posted_at, self._was_news = now, news
            posted = replace(own, views=own.views if news else [], answers=self._answered)
            store.post(REPORTS, {store.worker: dump(posted)}, CALM_EVERY + 2 * every)
            self._read()

    def snapshots(self) -> list[Snapshot]:
        """Ask the others for theirs, and return those that come in time."""
        store, request = self._store, secrets.token_hex(4)
        self._read()
        if not self._heard or store.append(ASK, request).wait() is None:
            return []
        ends, answered = self._clock() + ANSWERED_WITHIN, list[str]()
        while len(answered) < len(self._heard) and self._clock() < ends:
            threading.Event().wait(POLL)
            self._read()
            answered = [worker for worker, (x, _) in self._heard.items() if request in x.answers]
        fields = store.read(SNAPSHOTS).wait() or {}
        return [
            x for each in answered if each in fields and (x := load(Snapshot, fields[each].value))
        ]

    def leave(self) -> None:
        if self._posted_at > -math.inf:
            self._store.post(REPORTS, {self._store.worker: None}).wait()
            self._posted_at = -math.inf

    def _read(self) -> None:
        fields, now = self._store.read(REPORTS).wait() or {}, self._clock()
        self._heard = {
            worker: (report, now + field.left)
            for worker, field in fields.items()
            if worker != self._store.worker and (report := load(Report, field.value))
        }
