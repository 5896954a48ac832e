"""Records this worker's part of each incident, and keeps the fleet's list of them."""

import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable

from dbguard._admission.hold import LASTING
from dbguard._core.log import logger
from dbguard._monitoring import incidents
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.harm import Item
from dbguard._monitoring.incidents import ENDS_AFTER, KEPT_FOR, SETTLES, IncidentRecord
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Diagnosis, Event
from dbguard._monitoring.words import counted, duration
from dbguard._shared.store import Store

BOARD = "incidents"
SAVE_EVERY = 1.0
"""Seconds between saves of the open record, which is all that a killed worker loses."""


class History:
    """`read`, `save` and `forget` may block briefly."""

    def __init__(self, store: Store, controls: ActiveControls, unix: Callable[[], float]) -> None:
        self._store, self._controls, self._unix = store, controls, unix
        self._records: dict[str, IncidentRecord] = {}
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.open: IncidentRecord | None = None
        self._key, self._in_force, self._saved_at = "", set[str](), -math.inf
        self._logged: tuple[str, str | None] | None = None

    def all(self) -> list[IncidentRecord]:
        """Return one record for each incident, the oldest first, without reading the store."""
        with self._lock:
            return incidents.kept(incidents.joined(self._records), self._unix())

    def read(self) -> dict[str, bytes]:
        stored = {key: x.value for key, x in (self._store.read(BOARD).wait() or {}).items()}
        found = {
            key: record for key, text in stored.items() if (record := load(IncidentRecord, text))
        }
        with self._lock:
            # This worker's copies stand in for what the store has lost, or has yet to get.
            self._records |= found | ({self._key: self.open} if self.open else {})
        return {key: stored[key] for key in found}

    def forget(self) -> None:
        self._store.post(BOARD, dict.fromkeys(self.read())).wait()
        self._records = {}
        self.after_fork()

    def follow(
        self, diagnosis: Diagnosis, harm: Counter[Item], worker: str, *, trouble: bool
    ) -> None:
        """Open, extend or close this worker's record."""
        now, record = self._unix(), self.open
        if record is not None and now - record.until > ENDS_AFTER:
            self._close(record)
        if trouble and self.open is None:
            self._tidy()  # A worker that is killed never gets to close its record.
            self._key, self._logged, self._in_force = secrets.token_hex(8), None, set()
            self.open = IncidentRecord(now, now, worker)
        if (record := self.open) is None:
            return
        with self._lock:
            self._records[self._key] = record
            if trouble:
                record.extend(diagnosis, now)
            record.count(harm, observing=self._controls.flags.mode == "observe")
            controls, events = set(self._controls.described()), self._controls.recent_actions()
            events += [Event(now, f"In force: {each}") for each in controls - self._in_force]
            events += [Event(now, f"Lifted: {each}") for each in self._in_force - controls]
            self._in_force = controls
            if events:
                record.add(IncidentRecord(record.at, record.until, "", controls=events))

    @property
    def is_recent(self) -> bool:
        """Whether requests that end now may still have been harmed by the incident."""
        return self.open is not None and self._unix() - self.open.until < 2 * LASTING

    @property
    def is_due(self) -> bool:
        return self.open is not None and not 0 <= self._unix() - self._saved_at < SAVE_EVERY

    def save(self, evidence: IncidentRecord | None = None) -> None:
        """Store the open record, with the holders and statements of `evidence`."""
        if (record := self.open) is not None:
            with self._lock:
                if evidence is not None:
                    record.add(evidence)
                text, self._saved_at = dump(record), self._unix()
            self._store.post(BOARD, {self._key: text}, KEPT_FOR)

    def log(self) -> None:
        """Log the present cause once, when it has settled."""
        if (record := self.open) is None or record.until - record.causes[-1].at < SETTLES:
            return
        found = record.causes[-1].diagnosis
        if self._logged != (found.kind, found.culprit):
            began = "Shedding began" if record.causes[-1].refused else "An incident began"
            lines = [f"{'The cause has changed' if self._logged else began}. {found.sentence}"]
            self._logged = found.kind, found.culprit
            if found.statement:
                lines.append(f"  At {found.line or 'an unknown line'}: {found.statement}")
            lines += [f"  The guard: {found.doing}"] * bool(found.doing)
            lines += [
                f"  {x.lane} has held a connection for {duration(x.age)}, {x.sql_share:.0%} in "
                f"SQL, taken at {x.taken_at or 'an unknown line'}: {x.statement or 'idle'}"
                for x in record.holders
            ]
            logger.warning("%s", "\n".join(lines))

    def _close(self, record: IncidentRecord) -> None:
        self.save()
        self.open = None
        self._tidy()
        if self._logged:
            whole = next((x for x in reversed(self.all()) if x.at <= record.at), record)
            harm = whole.incident(self._unix())
            logger.warning(
                "Incident %s is over, after %s. %s had no real answer, and %d were late.",
                whole.id,
                duration(whole.until - whole.at),
                counted(sum(harm.refused.values()), "request"),
                sum(harm.late.values()),
            )

    def _tidy(self) -> None:
        """Store one record in place of the parts of each past incident, and drop the oldest."""
        stored, settled = self.read(), self._unix() - 2 * ENDS_AFTER
        wanted: dict[str, IncidentRecord] = {}
        for record in self.all():
            if record.until < settled:
                record.parts = sorted({*record.parts, record.id})
                wanted[record.id] = record
            else:  # Some worker may still add to its part.
                wanted |= {key: self._records[key] for key in record.parts if key in self._records}
        with self._lock:
            self._records = wanted
        texts = {key: dump(x) for key, x in wanted.items() if key not in stored or key == x.id}
        changed = {key: text for key, text in texts.items() if text != stored.get(key)}
        if changed or stored.keys() - wanted.keys():
            self._store.post(
                BOARD, {**dict.fromkeys(stored.keys() - wanted.keys()), **changed}, KEPT_FOR
            )
