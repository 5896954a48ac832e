"""Mirrors each breaker in pybreaker, which keeps its state and tells the listeners."""

import logging
import weakref
from collections import Counter

from pybreaker import CircuitBreaker, CircuitBreakerListener, CircuitBreakerState

from dbguard._admission.breaker import State
from dbguard._core.log import logger


class Listeners(CircuitBreakerListener):
    """Calls the user's listeners, so that an exception in one does not stop the others."""

    def __init__(self) -> None:
        self.all: list[CircuitBreakerListener] = []
        self.mirrors = weakref.WeakValueDictionary[str, "Mirror"]()

    def state_change(
        self,
        cb: CircuitBreaker,
        old_state: CircuitBreakerState | None,
        new_state: CircuitBreakerState,
    ) -> None:
        for listener in self.all:
            try:
                listener.state_change(cb, old_state, new_state)
            except Exception:
                logger.exception("Breaker listener %s failed", type(listener).__qualname__)


class Mirror:
    """The pybreaker objects of one engine and its lanes."""

    def __init__(self, engine: str, listeners: Listeners) -> None:
        self._engine = engine
        self._listeners = listeners
        self._breakers: dict[str, CircuitBreaker] = {}
        self.state: State = "closed"
        """That of the engine's own breaker."""
        self.changes = Counter[tuple[str, str]]()
        """How often each lane's breaker has changed to each state."""

    def change(self, lane: str, state: State, cause: str) -> None:
        """Record a change of state. An empty `lane` stands for the engine's own breaker."""
        self.state = self.state if lane else state
        self.changes[lane, state] += 1
        if lane not in self._breakers:
            name = f"{self._engine}: {lane}" if lane else self._engine
            self._breakers[lane] = CircuitBreaker(name=name, listeners=[self._listeners])
        breaker = self._breakers[lane]
        if state == "closed":
            logger.info("Breaker [%s] closed", breaker.name)
            breaker.close()
        elif state == "half-open":
            logger.debug("Breaker [%s] half-open", breaker.name)
            breaker.half_open()
        else:
            # Probes fail for as long as a fault lasts, so only the first opening is a warning.
            level = logging.WARNING if breaker.current_state == "closed" else logging.DEBUG
            logger.log(level, "Breaker [%s] opened: %s", breaker.name, cause)
            breaker.open()
