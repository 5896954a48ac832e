"""The fleet's list of incidents."""

import contextlib
import math
import secrets
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Protocol

from pydantic import TypeAdapter

from dbguard._core.log import logger
from dbguard._monitoring import incidents
from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.incidents import ENDS_AFTER, SETTLES, Record
from dbguard._monitoring.snapshot import Diagnosis, Event, Incident
from dbguard._monitoring.steady import answer_of
from dbguard._monitoring.words import duration

SAVE_EVERY = 1.0


class Archive(Protocol):
    """Where the records outlast the workers. Both methods block."""

    def read(self) -> dict[str, bytes] | None:
        """None while it cannot be reached."""

    def write(self, changes: Mapping[str, bytes]) -> bool:
        """An empty text removes a record."""


@cache
def _records() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


class History:
    """Only the worker that leads the diagnosis writes, so the fleet has one list."""

    def __init__(self, archive: Archive, unix: Callable[[], float]) -> None:
        self._archive, self._unix = archive, unix
        self._records: list[Record] = []
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.open: Record | None = None
        self._key, self._logged, self._in_force = "", object(), set[str]()
        self._saved_at, self._untidy = -math.inf, False

    def all(self) -> list[Incident]:
        """The latest first, as last read."""
        with self._lock:
            own = [self.open] if self.open else []
            records = self._records[:-1] + incidents.merged(self._records[-1:] + own)
        return [record.incident(self._unix()) for record in reversed(records)]

    def read(self) -> dict[str, Record] | None:
        if (texts := self._archive.read()) is None:
            return None
        stored = {}
        for key, text in texts.items():
            with contextlib.suppress(ValueError):  # Of a later release.
                stored[key] = _records().validate_json(text)
        self._take(*stored.values())
        return stored

    def forget(self) -> None:
        self._archive.write(dict.fromkeys(self._archive.read() or (), b""))
        self._records = []
        self.after_fork()

    def follow(
        self, diagnosis: Diagnosis, evidence: Mapping[str, Evidence], controls: list[str]
    ) -> None:
        """Called several times a second, with no `evidence` while another worker leads."""
        now, record = self._unix(), self.open
        if record is not None and (not evidence or now - record.until > ENDS_AFTER):
            self._close(record, ended=bool(evidence))
        with self._lock:
            if evidence and is_incident(diagnosis):
                self.open = self.open or self._begin(next(iter(evidence.values())).worker, now)
                self.open.go_on(diagnosis, evidence, now)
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
            self._archive.write({self._key: _records().dump_json(record)})
        self._saved_at = self._unix()

    def _begin(self, worker: str, now: float) -> Record:
        self._key, self._logged, self._in_force = secrets.token_hex(8), object(), set()
        self._untidy = True  # Workers that keep being killed never close theirs.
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
            line = "Incident %s is over, after %s. %d requests had no real answer."
            logger.warning(
                line, whole.id, duration(whole.until - whole.at), sum(whole.refused.values())
            )

    def _take(self, *records: Record) -> None:
        with self._lock:
            known = incidents.merged([*self._records, *records])
            self._records = incidents.kept(known, self._unix())

    def _tidy(self) -> None:
        """Leave one record for each incident that is kept, also if the archive has lost some."""
        if (stored := self.read()) is not None:
            wanted = {record.id: record for record in self._records}
            changes = {k: _records().dump_json(r) for k, r in wanted.items() if stored.get(k) != r}
            changes |= dict.fromkeys(stored.keys() - wanted.keys(), b"")
            self._untidy = bool(changes) and not self._archive.write(changes)

    def _log(self, record: Record) -> None:
        diagnosis = record.causes[-1].diagnosis
        if self._logged != (answer := answer_of(diagnosis)):
            began = "Shedding began" if record.refused else "An incident began"
            event = "The cause has changed" if isinstance(self._logged, tuple) else began
            self._logged = answer
            logger.warning("%s. %s", event, "\n".join(_lines(diagnosis, record)))


def is_incident(diagnosis: Diagnosis) -> bool:
    """An operator may keep a lesser route degraded for weeks."""
    return diagnosis.kind not in ("calm", "degraded") or bool(diagnosis.critical.degraded)


def _lines(diagnosis: Diagnosis, record: Record) -> list[str]:
    statement = f"  At {diagnosis.line or 'an unknown line'}: {diagnosis.statement}"
    holders = [
        f"  {h.lane} has held a connection for {duration(h.age)}, {h.sql_share:.0%} in SQL, "
        f"taken at {h.taken_at or 'an unknown line'}: {h.statement or 'idle'}"
        for h in record.holders
    ]
    first = " ".join(filter(None, [diagnosis.sentence, diagnosis.doing]))
    return [first, *[statement] * bool(diagnosis.statement), *holders]
