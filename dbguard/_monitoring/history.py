"""The fleet's list of incidents."""

import math
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from dbguard._core.log import logger
from dbguard._monitoring import incidents
from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.incidents import ENDS_AFTER, SETTLES, Record
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Diagnosis, Event, Incident
from dbguard._monitoring.steady import answer_of
from dbguard._monitoring.words import counted, duration

SAVE_EVERY = 1.0
"""Seconds between saves of the open incident, which is all that a killed worker loses."""


class Archive(Protocol):
    """Where the records outlast the workers. Both methods block."""

    def read(self) -> dict[str, bytes] | None:
        """Return every record by its key, or None while the archive cannot be reached."""

    def write(self, changes: Mapping[str, bytes]) -> bool:
        """Store records, or remove those with an empty text. Return whether that worked."""


class History:
    """Only the worker that leads the diagnosis writes, so the fleet has one list."""

    def __init__(self, archive: Archive, unix: Callable[[], float]) -> None:
        self._archive, self._unix = archive, unix
        self._records: list[Record] = []
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.open: Record | None = None
        self._key, self._in_force = "", set[str]()
        self._logged: tuple[str, str | None] | None = None
        self._saved_at, self._untidy = -math.inf, False

    def all(self) -> list[Incident]:
        """Return the incidents, the latest first, without reading the archive again."""
        with self._lock:
            own = [self.open] if self.open else []
            records = self._records[:-1] + incidents.merged(self._records[-1:] + own)
        return [record.incident(self._unix()) for record in reversed(records)]

    def read(self) -> dict[str, Record] | None:
        if (texts := self._archive.read()) is None:
            return None
        stored = {key: record for key, text in texts.items() if (record := load(Record, text))}
        self._take(*stored.values())
        return stored

    def forget(self) -> None:
        self._archive.write(dict.fromkeys(self._archive.read() or (), b""))
        self._records = []
        self.after_fork()

    def follow(
        self, diagnosis: Diagnosis, evidence: Mapping[str, Evidence], controls: list[str]
    ) -> None:
        """Open, extend or close the incident. `evidence` is empty while another worker leads."""
        now, record = self._unix(), self.open
        if record is not None and (not evidence or now - record.until > ENDS_AFTER):
            self._close(record, ended=bool(evidence))
        with self._lock:
            if evidence and is_incident(diagnosis):
                self.open = self.open or self._begin(next(iter(evidence.values())).worker, now)
                self.open.extend(diagnosis, evidence, now)
            if (record := self.open) is not None:
                self._note_controls(record, evidence, set(controls), now)
        if record is not None and now - record.causes[-1].at >= SETTLES:
            self._log(record)
        if not 0 <= now - self._saved_at < SAVE_EVERY:
            self.save()

    def save(self) -> None:
        if self._untidy:
            self._tidy()
        if (record := self.open) is not None:
            self._archive.write({self._key: dump(record)})
        self._saved_at = self._unix()

    def _begin(self, worker: str, now: float) -> Record:
        self._key, self._logged, self._in_force = secrets.token_hex(8), None, set()
        self._untidy = True  # Tidy now too, since a worker that is killed never gets to close.
        return Record(now, now, worker)

    def _note_controls(
        self, record: Record, evidence: Mapping[str, Evidence], controls: set[str], now: float
    ) -> None:
        events = [action for each in evidence.values() for action in each.actions]
        events += [Event(now, f"In force: {each}") for each in controls - self._in_force]
        events += [Event(now, f"Lifted: {each}") for each in self._in_force - controls]
        self._in_force = controls
        record.add(Record(record.at, record.until, "", controls=events))

    def _close(self, record: Record, *, ended: bool) -> None:
        self._take(record)
        self.open, self._untidy, self._saved_at = None, True, -math.inf
        if ended:
            self._log(record)
            whole = self._records[-1]
            line = "Incident %s is over, after %s. %s had no real answer."
            refused = counted(sum(whole.refused.values()), "request")
            logger.warning(line, whole.id, duration(whole.until - whole.at), refused)

    def _take(self, *records: Record) -> None:
        with self._lock:
            known = incidents.merged([*self._records, *records])
            self._records = incidents.kept(known, self._unix())

    def _tidy(self) -> None:
        """Leave one record for each incident that is kept, also if the archive has lost some."""
        if (stored := self.read()) is not None:
            wanted = {record.id: record for record in self._records}
            changes = {k: dump(r) for k, r in wanted.items() if stored.get(k) != r}
            changes |= dict.fromkeys(stored.keys() - wanted.keys(), b"")
            self._untidy = bool(changes) and not self._archive.write(changes)

    def _log(self, record: Record) -> None:
        diagnosis = record.causes[-1].diagnosis
        if self._logged != (answer := answer_of(diagnosis)):
            began = "Shedding began" if record.refused else "An incident began"
            event = "The cause has changed" if self._logged else began
            self._logged = answer
            logger.warning("%s. %s", event, "\n".join(_lines(diagnosis, record)))


def is_incident(diagnosis: Diagnosis) -> bool:
    """A degraded route is no incident unless it is critical, since it may stay so for weeks."""
    return diagnosis.kind not in ("calm", "degraded") or bool(diagnosis.critical.degraded)


def _lines(diagnosis: Diagnosis, record: Record) -> list[str]:
    lines = [diagnosis.sentence]
    if diagnosis.statement:
        lines.append(f"  At {diagnosis.line or 'an unknown line'}: {diagnosis.statement}")
    if diagnosis.doing:
        lines.append(f"  The guard: {diagnosis.doing}")
    return lines + [
        f"  {h.lane} has held a connection for {duration(h.age)}, {h.sql_share:.0%} in SQL, "
        f"taken at {h.taken_at or 'an unknown line'}: {h.statement or 'idle'}"
        for h in record.holders
    ]
