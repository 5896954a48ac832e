"""Shares among workers which lanes are slow.

Otherwise every worker would have to start a slow request on each such lane to find that out.
"""

from collections.abc import Iterator

from dbguard._admission.classifier import REPEATED, Classifier
from dbguard._admission.lane import Lane, Permit, Waiter
from dbguard._admission.ledger import Note, Write
from dbguard._core.policy import SLOW

PREFIX = "slow "
LASTS = 6.0
"""Seconds for which a note about a lane stays in the ledger."""
REMEMBERED = 120.0
"""Seconds for which a worker still believes a note after last seeing it."""
MOST = 64
"""No lane is noted as slow while the ledger has this many notes."""


class SlowLanes:
    """One slow hold marks a lane as slow in the ledger, and a quick hold anywhere clears that."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._slow: dict[str, float] = {}
        """The lanes that other workers have noted as slow, and when this worker first heard so."""
        self._heard_at: dict[str, float] = {}
        self._mixed: set[str] = set()
        self._asked: set[Lane] = set()
        self._now = 0.0

    def noted(self, lane: Lane) -> bool:
        if (since := self._slow.get(lane.spec.name)) is None:
            return False
        self._asked.add(lane)
        return lane.quick_granted < since - SLOW

    def presumes(self, lane: Lane) -> bool:
        """Whether the lane's next hold is likely to be slow. A new lane gets one hold at a time."""
        if lane.critical:
            return False
        # Background work can afford to wait, and its worker may have no other work to compare with.
        if lane.spec.tasks and (lane.mean_sql > SLOW or not lane.mean_hold):
            return True
        if (lane.permits and not lane.mean_hold) or (self._slow and self.noted(lane)):
            return True
        overdue = lane.overdue in lane.permits and lane.quick_granted < lane.overdue_since
        if not (lane.slow_run or overdue):
            return False
        if lane.spec.name in self._mixed or self._classifier.is_mixed(lane, self._now):
            return lane.proved and lane.slow_run > 2 * REPEATED
        return lane.proved or bool(lane.permits)

    def expects_slow(self, waiter: Waiter) -> bool:
        """Whether a suspect will really be slow. Its caller may just have another request open."""
        lane, key = waiter.lane, waiter.blamed
        if key is not None and any(p.proved and p.blamed == key for p in lane.permits):
            return True
        known = key is not None and not lane.critical and lane.verdicts.count(~key) >= REPEATED
        return known or self.presumes(lane)

    def writes(
        self, counted: list[Permit], notes: dict[str, Note], heard_at: float, now: float
    ) -> Iterator[Write]:
        self._now = now
        for lane in self._asked:
            if lane.spec.name in self._slow and not self.noted(lane):
                yield Write(PREFIX + lane.spec.name, "", LASTS, force=True, announce=True)
        for lane in {permit.lane for permit in counted if permit.proved and permit.blamed is None}:
            note = notes.get(name := PREFIX + lane.spec.name)
            left = 0.0 if note is None else note.left - (now - heard_at)
            due = left <= 0 or (left < LASTS / 2 and lane.spec.name not in self._mixed)
            mixed = self._classifier.is_mixed(lane, now)
            if due and lane.slow_run and not (lane.critical or mixed) and len(notes) < MOST:
                yield Write(name, "1", LASTS, force=left > 0, announce=True)

    def hear(self, notes: dict[str, Note], worker: str, now: float) -> None:
        found = {name[len(PREFIX) :]: x for name, x in notes.items() if name.startswith(PREFIX)}
        self._mixed = {name for name, note in found.items() if not note.value}
        for name, note in found.items():
            if note.value and (note.owner != worker or name in self._slow):
                self._slow.setdefault(name, now)
                self._heard_at[name] = now
        # A note can expire while its lane waits for a share, so expiry does not mean recovery.
        for name, at in list(self._heard_at.items()):
            if name in self._mixed or now - at > REMEMBERED:
                del self._slow[name], self._heard_at[name]
        self._asked = {lane for lane in self._asked if lane.spec.name in self._slow}
