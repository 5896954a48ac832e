"""One diagnosis for the whole fleet.

A worker with anything slow or wrong posts its evidence as a note in a ledger. The first of them
leads: it reads all the notes, and posts the diagnosis for the others. A calm fleet sends nothing.
"""

import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from dbguard._core.ledger import EVERY_NOTE, PRIVATE, Ask, SharedLedger, Write
from dbguard._monitoring import advice
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.diagnosis import Finding, calm, diagnose
from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Critical, Diagnosis
from dbguard._monitoring.steady import Steady
from dbguard._monitoring.words import listed

LEADER = f"{PRIVATE}leader"
NOTE_LASTS = 1.5
"""Seconds until a note expires. A worker can miss a few looks, but a dead leader is soon gone."""
OBSERVING = "It only observes, and holds nothing back. `dbguard mode enforce` lets it act."


class Diagnoser:
    def __init__(
        self,
        gather: Callable[[], tuple[Evidence, Critical]],
        ledger: Callable[[], SharedLedger],
        controls: ActiveControls,
        clock: Callable[[], float],
    ) -> None:
        self._gather, self._ledger, self._clock = gather, cache(ledger), clock
        self._controls, self._flags = controls, controls.flags
        self.after_fork()

    def after_fork(self) -> None:
        self._id, self._lock = secrets.token_hex(8), threading.Lock()
        self._steady, self._own = Steady(), Evidence("")
        self._others: dict[str, Evidence] = {}
        self._heard_at = -math.inf
        self._posted = self._following = False

    @property
    def last(self) -> Diagnosis:
        return self._steady.diagnosis

    def read(self) -> Diagnosis:
        """Diagnose without waiting, from a fresh look here and the others' last notes."""
        with self._lock:
            self._own, critical = self._gather()
            return self._judge(critical)

    def confer(self, *, stay: bool) -> tuple[Diagnosis, dict[str, Evidence]]:
        """Exchange notes with the fleet, which blocks, and diagnose.

        Also return every worker's evidence if this one leads, and none otherwise. A calm worker
        withdraws from the ledger, unless it must `stay` to finish an incident.
        """
        diagnosis = self.read()
        if not (stay or diagnosis.kind != "calm" or _is_news(self._own)):
            self.leave()
            return diagnosis, {}
        was_leading = self._posted and not self._following
        self._exchange(diagnosis, read_all=was_leading)
        if not (was_leading or self._following):
            self._exchange(diagnosis, read_all=True)
        with self._lock:
            everyone = {} if self._following else {self._id: self._own, **self._others}
            return self._judge(diagnosis.critical), everyone

    def leave(self) -> None:
        if self._posted:
            self._posted, self._following, self._others = False, False, {}
            notes = Write(self._id, "", 0), Write(LEADER, "", 0)
            self._ledger().exchange(self._id, Ask(None, notes))

    def _exchange(self, diagnosis: Diagnosis, *, read_all: bool) -> None:
        notes = (
            Write(self._id, dump(self._own).decode(), NOTE_LASTS),
            Write(LEADER, dump(diagnosis).decode(), NOTE_LASTS),
        )
        wanted = (LEADER, EVERY_NOTE) if read_all else (LEADER,)
        reply = self._ledger().exchange(self._id, Ask(None, notes, wanted))
        heard = reply.notes if reply else {}
        leader, others = heard.pop(LEADER, None), {}
        for worker, note in heard.items():
            if worker != self._id and (evidence := load(Evidence, note.value)):
                others[worker] = evidence
        led = load(Diagnosis, leader.value) if leader and leader.owner != self._id else None
        with self._lock:
            self._posted, self._following = True, led is not None
            self._others, self._heard_at = others, self._clock()
            if led is not None:
                self._steady.adopt(led, self._heard_at)

    def _judge(self, critical: Critical) -> Diagnosis:
        now, diagnosis = self._clock(), self._steady.diagnosis
        fresh = now - self._heard_at < NOTE_LASTS
        # A follower sees only part of the picture, but is never calm while it refuses work.
        refusing = self._own.turned_away or any(each.refusing for each in self._own.engines)
        if not (self._following and fresh) or (refusing and diagnosis.kind == "calm"):
            evidence = [self._own, *(self._others.values() if fresh else ())]
            finding = diagnose(evidence) or self._degraded(evidence, critical)
            if finding is not None:
                finding.diagnosis.workers = len(evidence)
            recovering = any(engine.recovering for each in evidence for engine in each.engines)
            diagnosis = self._steady.update(
                finding or Finding(calm(evidence), 1), now, recovering=recovering
            )
        if diagnosis.kind != "calm" and not self._flags.enforcing:
            diagnosis = replace(diagnosis, doing=OBSERVING)
        remedies = self._controls.not_in_force(diagnosis.remedies)
        return replace(diagnosis, critical=critical, remedies=remedies)

    def _degraded(self, evidence: list[Evidence], critical: Critical) -> Finding | None:
        """Explain why requests get no real answer although there is no overload."""
        flags = self._flags
        routes = critical.degraded or sorted({r for each in evidence for r in each.turned_away})
        if not routes:
            return None
        lifts = [advice.remedy("restore", x) for x in sorted(flags.degraded | flags.degraded_lanes)]
        lifts += [advice.remedy("restore-caller", x) for x in sorted(flags.degraded_callers)]
        sentence = f"There is no overload, but requests to {listed(routes)} get no real answer."
        if not lifts:
            hint = "The app itself answers 502, 503 or 504, or its cache loads take too long."
            return Finding(Diagnosis("degraded", sentence, routes[0], advice=hint))
        found = Diagnosis("degraded", sentence, lifts[0].target)
        found.doing = f"An operator has told it to degrade {listed([x.target for x in lifts])}."
        found.advice, found.remedies = "Lift that when you can.", lifts[: advice.MOST_REMEDIES]
        return Finding(found)


def _is_news(own: Evidence) -> bool:
    """Whether a calm worker should post its evidence, which may explain another's trouble."""
    slow = any(use.weight for engine in own.engines for use in engine.uses)
    held_back = any(engine.budget is not None and engine.waiting for engine in own.engines)
    return slow or held_back or bool(own.actions) or any(each.slowed for each in own.engines)
