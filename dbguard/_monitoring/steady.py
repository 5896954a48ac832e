"""Keeps the diagnosis from changing with each reading."""

import math

from dbguard._monitoring.diagnosis import Finding
from dbguard._monitoring.snapshot import Diagnosis

PATIENCE = 1.5
"""The most seconds for which a new answer must hold before it is given."""


class Steady:
    """The longer an answer has stood, the longer another must hold to replace it."""

    def __init__(self) -> None:
        self.diagnosis = Diagnosis()
        self._since = self._doubted_at = -math.inf
        self._rival: object = None
        self._strong = False

    def adopt(self, diagnosis: Diagnosis, now: float) -> None:
        if answer_of(diagnosis) != answer_of(self.diagnosis):
            self._since = now
        self.diagnosis, self._rival, self._strong = diagnosis, None, True

    def update(self, finding: Finding, now: float, *, recovering: bool) -> Diagnosis:
        """Take in a finding, and return the diagnosis to show.

        While the gates are `recovering`, a finding without strength never replaces a real cause.
        """
        new, old, weak = finding.diagnosis, self.diagnosis, not finding.strength
        if answer_of(new) != self._rival:
            self._rival, self._doubted_at = answer_of(new), now
        patience = min(PATIENCE, (self._doubted_at - self._since) / 2)
        same = answer_of(new) == answer_of(old)
        if same or old.kind in ("calm", "degraded") or new.kind == "unreachable":
            patience = 0
        elif weak and self._strong:
            patience = math.inf if recovering else PATIENCE
        if now - self._doubted_at >= patience:
            self.adopt(new, now)
            self._strong = not weak
        return self.diagnosis


def answer_of(diagnosis: Diagnosis) -> tuple[str, str | None]:
    """Return what identifies a cause, without the figures that change from look to look."""
    return diagnosis.kind, diagnosis.culprit
