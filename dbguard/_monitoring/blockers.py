"""Follows the root of a lock queue from one look into the server to the next."""

from dbguard._admission.hold import RECENT
from dbguard._monitoring.report import EngineView
from dbguard._monitoring.snapshot import Inside


class Blockers:
    def __init__(self) -> None:
        self._last: Inside | None = None
        self._root: tuple[int | None, str | None] | None = None
        self._since = self._until = 0.0
        self._takes_turns = False
        self._running: dict[int, float] = {}

    def follow(self, inside: Inside | None, view: EngineView, running: int, now: float) -> None:
        """Add to `view` what the server said last. The same answer may be given many times.

        `running` is how many of this worker's statements have run for long by now.
        """
        self._running = {n: at for n, at in self._running.items() if now - at < RECENT}
        self._running[running] = now
        view.long_statements = max(self._running)
        if inside is not self._last:
            first = inside.blockers[0] if inside and inside.blockers else None
            root = None if first is None else (first.session, first.transaction)
            if root != self._root:
                self._since, self._takes_turns = now, bool(root and self._root)
            self._last, self._root, self._until = inside, root, now
        view.inside, view.takes_turns = inside, self._takes_turns
        view.blocked_for = self._until - self._since if self._root else 0.0
