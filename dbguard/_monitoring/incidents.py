"""The record of an overload, and which records are kept."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.snapshot import Cause, Diagnosis, Event, Holder, Incident, Statement
from dbguard._monitoring.steady import answer_of

ENDS_AFTER = 10.0
"""An incident ends after this many seconds without trouble."""
SETTLES = 1.0
"""A cause that is replaced within this many seconds was only a first guess, and is dropped."""
DESCRIBED = 3.0
"""Seconds for which a new cause's description is updated. Later the guard has blunted it."""
MOST_CAUSES, MOST_CONTROLS, MOST_WORKERS, SHOWN = 20, 50, 1000, 5
"""These bound a record's size, however long it lasts. `SHOWN` is for holders and statements."""
LATEST, LARGEST, KEPT_FOR = 10, 40, 90 * 86_400
"""The latest incidents are kept, and the largest of the last 90 days, so small ones evict none."""


@dataclass(slots=True)
class Record:
    """What one worker has seen of an incident while it led the fleet. Times are Unix times."""

    at: float
    until: float
    worker: str
    causes: list[Cause] = field(default_factory=list)
    totals: dict[str, dict[str, tuple[int, int]]] = field(default_factory=dict)
    """By worker and tier, the running count of refusals before the incident and at its end.

    Unlike differences, such pairs can be merged without counting any refusal twice.
    """
    controls: list[Event] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)

    @property
    def id(self) -> str:
        return time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.at))

    @property
    def refused(self) -> dict[str, int]:
        counts = Counter[str]()
        for tiers in self.totals.values():
            counts.update({tier: after - before for tier, (before, after) in tiers.items()})
        return dict(+counts)

    def extend(self, diagnosis: Diagnosis, evidence: Mapping[str, Evidence], now: float) -> None:
        """Note that the incident still goes on `now`, with this cause."""
        causes, self.until = self.causes, now
        changed = causes and answer_of(causes[-1].diagnosis) != answer_of(diagnosis)
        began = causes.pop().at if changed and causes[-1].until - causes[-1].at < SETTLES else now
        if not causes or answer_of(causes[-1].diagnosis) != answer_of(diagnosis):
            causes.append(Cause(began, now, diagnosis))
        elif now - causes[-1].at < DESCRIBED:
            causes[-1].diagnosis = diagnosis
        causes[-1].until = now
        for worker, each in evidence.items():
            totals = {worker: each.refused} if each.refused else {}
            self.add(Record(now, now, "", [], totals, [], each.holders, each.statements))

    def add(self, other: "Record") -> None:
        """Merge `other` into this record. Adding the same one twice changes nothing."""
        self.at, self.until = min(self.at, other.at), max(self.until, other.until)
        self.causes = _joined([*self.causes, *other.causes])
        for worker, tiers in other.totals.items():
            if worker in self.totals or len(self.totals) < MOST_WORKERS:
                own = self.totals.setdefault(worker, {})
                for tier, span in tiers.items():
                    both = (*span, *own.get(tier, ()))
                    own[tier] = min(both), max(both)
        events = {(event.at, event.text): event for event in [*self.controls, *other.controls]}
        self.controls = [events[key] for key in sorted(events)][-MOST_CONTROLS:]
        holders = sorted([*self.holders, *other.holders], key=lambda holder: holder.age)
        oldest = {(h.lane, h.statement, h.taken_at): h for h in holders}.values()
        self.holders = sorted(oldest, key=lambda holder: -holder.age)[:SHOWN]
        statements = sorted([*self.statements, *other.statements], key=lambda each: each.seconds)
        costliest = {each.fingerprint: each for each in statements}.values()
        self.statements = sorted(costliest, key=lambda each: -each.seconds)[:SHOWN]

    def incident(self, now: float) -> Incident:
        longest = max(self.causes, key=lambda cause: cause.until - cause.at)
        ended = self.until if now - self.until > ENDS_AFTER else None
        details = self.causes, self.refused, self.controls, self.holders, self.statements
        return Incident(self.id, self.at, ended, self.worker, longest.diagnosis, *details)


def merged(records: Iterable[Record]) -> list[Record]:
    """Join the records that successive leaders made of each incident, and sort the oldest first."""
    found: list[Record] = []
    for record in sorted((each for each in records if each.causes), key=lambda each: each.at):
        if not found or record.at - found[-1].until > ENDS_AFTER:
            found.append(Record(record.at, record.until, record.worker))
        found[-1].add(record)
    return found


def kept(records: list[Record], now: float) -> list[Record]:
    """Choose the latest records and the largest others. Size is refusals plus seconds."""
    earlier = [record for record in records[:-LATEST] if now - record.until < KEPT_FOR]
    earlier.sort(key=lambda record: sum(record.refused.values()) + record.until - record.at)
    return sorted([*earlier[-LARGEST:], *records[-LATEST:]], key=lambda record: record.at)


def _joined(causes: list[Cause]) -> list[Cause]:
    """Join equal causes that are adjacent or overlap. If too many remain, drop the shortest."""
    found: list[Cause] = []
    for cause in sorted(causes, key=lambda cause: cause.at):
        answer = answer_of(cause.diagnosis)
        alike = [each for each in found if answer_of(each.diagnosis) == answer]
        if alike and (alike[-1] is found[-1] or cause.at <= alike[-1].until):
            alike[-1].until = max(alike[-1].until, cause.until)
        else:
            found.append(replace(cause))
    while len(found) > MOST_CAUSES:
        found.remove(min(found[:-1], key=lambda cause: cause.until - cause.at))
    return found
