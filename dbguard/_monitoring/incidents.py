"""The record of an incident. Each worker keeps its own, and whoever reads them joins them."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dbguard._admission.hold import LATE
from dbguard._monitoring.harm import TURNED_AWAY, Item
from dbguard._monitoring.snapshot import (
    Cause,
    Change,
    Diagnosis,
    Estimate,
    Event,
    Holder,
    Incident,
    Statement,
)
from dbguard._monitoring.tables import added
from dbguard._monitoring.words import counted, duration, moment

ENDS_AFTER = 10.0
"""An incident ends after this many seconds without trouble."""
SETTLES = 1.0
"""A cause that is replaced within this many seconds was only a first guess, and is dropped."""
DESCRIBED = 3.0
"""Seconds for which a new cause's description is updated. Later the guard has blunted it."""
MOST_CAUSES, MOST_CONTROLS, MOST_CHANGES, SHOWN = 20, 50, 100, 5
"""These bound a record's size, however long it lasts. `SHOWN` is for holders and statements."""
LATEST, LARGEST, KEPT_FOR = 10, 40, 90 * 86_400
"""The latest incidents are kept, and the largest of the last 90 days, so small ones evict none."""
_COUNTS = ("held_back", "refused", "cancelled", "late")


@dataclass(slots=True)
class IncidentRecord:
    """Times are Unix times. Fields may be added, but those that are here must stay readable."""

    at: float
    until: float
    worker: str
    causes: list[Cause] = field(default_factory=list)
    controls: list[Event] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    """What `enforce` would have changed while the mode was `observe`."""
    parts: list[str] = field(default_factory=list)
    """The keys of the records that were joined into this one."""
    totals: dict[str, dict[str, tuple[int, int]]] = field(default_factory=dict)
    """How 0.4.0 stored refusals: by worker and tier, a running count at the start and the end."""

    @property
    def id(self) -> str:
        return time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.at))

    def extend(self, diagnosis: Diagnosis, now: float) -> None:
        """Note that the incident still goes on `now`, with this cause."""
        causes, self.until = self.causes, now
        if not causes or _answer(causes[-1]) != (diagnosis.kind, diagnosis.culprit):
            if not causes or causes[-1].until - causes[-1].at >= SETTLES:
                causes.append(Cause(now, now, diagnosis))
            causes[-1].diagnosis = diagnosis
        elif now - causes[-1].at < DESCRIBED and diagnosis.advice:  # One that has passed has none.
            causes[-1].diagnosis = diagnosis
        causes[-1].until = now
        self.causes = _in_turn(causes)

    def count(self, items: Counter[Item], *, observing: bool) -> None:
        """Put this harm down to the present cause."""
        cause = self.causes[-1]
        for item, count in items.items():
            if item.outcome in (*TURNED_AWAY, "failed"):
                cause.refused = added([cause.refused, {item.tier.value: count}])
            elif item.what in ("late", "slow", "held_back") and item.blamed is None:
                cause.late = added([cause.late, {item.tier.value: count}])
        if observing:
            self.changes = _changes([*self.changes, *changes_in(items)])

    def add(self, other: "IncidentRecord") -> None:
        self.at, self.until = min(self.at, other.at), max(self.until, other.until)
        self.causes = _in_turn([*self.causes, *other.causes])
        self.controls = _once([*self.controls, *other.controls])
        self.changes = _changes([*self.changes, *other.changes])
        holders = sorted([*self.holders, *other.holders], key=lambda holder: holder.age)
        oldest = {(h.lane, h.statement, h.taken_at): h for h in holders}.values()
        self.holders = sorted(oldest, key=lambda holder: -holder.age)[:SHOWN]
        statements = sorted([*self.statements, *other.statements], key=lambda each: each.seconds)
        costliest = {each.fingerprint: each for each in statements}.values()
        self.statements = sorted(costliest, key=lambda each: -each.seconds)[:SHOWN]
        for worker, tiers in other.totals.items():
            own = self.totals.setdefault(worker, {})
            for tier, span in tiers.items():
                own[tier] = min(*span, *own.get(tier, ())), max(*span, *own.get(tier, ()))

    def incident(self, now: float) -> Incident:
        longest = max(self.causes, key=lambda cause: cause.until - cause.at)
        ended = self.until if now - self.until > ENDS_AFTER else None
        former = [
            {x: b - a for x, (a, b) in tiers.items() if b > a} for tiers in self.totals.values()
        ]
        refused = added([*former, *(cause.refused for cause in self.causes)])
        late = added([cause.late for cause in self.causes])
        details = self.causes, refused, self.controls, self.holders, self.statements, late
        return Incident(self.id, self.at, ended, self.worker, longest.diagnosis, *details)


def joined(records: Mapping[str, IncidentRecord]) -> list[IncidentRecord]:
    """Make one record of each incident, the oldest first. `records` are by key."""
    absorbed = {part for key, each in records.items() for part in each.parts if part != key}
    found: list[IncidentRecord] = []
    for key, record in sorted(records.items(), key=lambda item: item[1].at):
        if record.causes and key not in absorbed:
            if not found or record.at - found[-1].until > ENDS_AFTER:
                found.append(IncidentRecord(record.at, record.until, record.worker))
            found[-1].add(record)
            found[-1].parts = sorted({*found[-1].parts, *record.parts, key})
    return found


def kept(records: list[IncidentRecord], now: float) -> list[IncidentRecord]:
    """Choose the latest records and the largest others. Size is requests harmed plus seconds."""

    def size(record: IncidentRecord) -> float:
        whole = record.incident(now)
        return sum(whole.refused.values()) + sum(whole.late.values()) + record.until - record.at

    earlier = sorted((x for x in records[:-LATEST] if now - x.until < KEPT_FOR), key=size)
    return sorted([*earlier[-LARGEST:], *records[-LATEST:]], key=lambda record: record.at)


def estimate(records: Sequence[IncidentRecord]) -> Estimate:
    observed = [record for record in records if record.changes]
    changes = _changes(change for record in observed for change in record.changes)
    if not observed:
        return Estimate("No incident has been recorded in observe mode.", [])
    held_back, refused, cancelled, late = (sum(getattr(x, n) for x in changes) for n in _COUNTS)
    return Estimate(
        f"Since {moment(observed[0].at)}, dbguard has only observed "
        f"{counted(len(observed), 'incident')}. Meanwhile "
        f"{counted(late, 'innocent request')} waited over {duration(LATE)} for a connection. In "
        f"enforce mode it would have held back about {counted(held_back, 'request')}, refused "
        f"{refused} and cancelled {cancelled}. These three are estimates, since acting would have "
        "changed what came next. Refusals and cancels are the least sure.",
        changes,
    )


def changes_in(items: Counter[Item]) -> list[Change]:
    return [
        Change(item.lane, caller, *(count * (item.what == name) for name in _COUNTS))
        for item, count in items.items()
        if item.what in _COUNTS
        for caller in [item.blamed.name if item.blamed and item.blamed.kind == "caller" else None]
    ]


def _changes(rows: Iterable[Change]) -> list[Change]:
    """One row for each route and caller, the largest first. The smallest share a row."""
    counts: dict[tuple[str, str | None], Counter[str]] = {}
    for row in rows:
        sums = counts.setdefault((row.route, row.caller), Counter())
        sums.update({name: getattr(row, name) for name in _COUNTS})
    others = counts.pop(("(others)", None), Counter())
    largest = sorted(counts.items(), key=lambda item: -item[1].total())
    others = sum((sums for _, sums in largest[MOST_CHANGES:]), others)
    found = [Change(route, caller, **sums) for (route, caller), sums in largest[:MOST_CHANGES]]
    return [*found, Change("(others)", None, **others)] if others else found


def _answer(cause: Cause) -> tuple[str, str | None]:
    return cause.diagnosis.kind, cause.diagnosis.culprit


def _in_turn(causes: list[Cause]) -> list[Cause]:
    """Join equal causes that are adjacent or overlap. If too many remain, join the shortest too."""

    def join(cause: Cause, other: Cause) -> None:
        cause.until = max(cause.until, other.until)
        cause.refused = added([cause.refused, other.refused])
        cause.late = added([cause.late, other.late])

    found: list[Cause] = []
    for cause in sorted(causes, key=lambda cause: cause.at):
        alike = [each for each in found if _answer(each) == _answer(cause)]
        if alike and (alike[-1] is found[-1] or cause.at <= alike[-1].until):
            join(alike[-1], cause)
        else:
            found.append(replace(cause))
    while len(found) > MOST_CAUSES:
        at = min(range(1, len(found) - 1), key=lambda n: found[n].until - found[n].at)
        join(found[at - 1], found.pop(at))
    return found


def _once(events: list[Event]) -> list[Event]:
    """Every worker notes that a control is set or lifted. Keep the first to do so."""
    found, last = [], dict[object, str]()
    for event in sorted(events, key=lambda event: event.at):
        subject = event.text.partition(": ")[2] or event.at
        if last.get(subject) != event.text:
            last[subject] = event.text
            found.append(event)
    return found[-MOST_CONTROLS:]
