"""A guard's engines, their gates, and how many connections each keeps in reserve."""

import contextlib
import os
import re
import threading
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import sqlalchemy as sa
from sqlalchemy.engine import Engine

from dbguard._admission.admission import Admission, OnChange
from dbguard._admission.breaker import State
from dbguard._admission.door import Door
from dbguard._admission.gate import Gate
from dbguard._admission.permit import Permit
from dbguard._core.context import own_owner
from dbguard._core.flags import RuntimeFlags
from dbguard._core.ledger import SharedLedger
from dbguard._core.log import logger, printable
from dbguard._core.policy import LaneSpec
from dbguard._core.settings import unique
from dbguard._core.tags import digest
from dbguard._database import pools, private, sessions
from dbguard._database.everywhere import adopt_all
from dbguard._database.hooks import Hooks, hooks_of
from dbguard._database.identity import identity_of, port_of
from dbguard._database.server import Services
from dbguard._database.supervisor import Supervisor
from dbguard._monitoring.snapshot import Blocker
from dbguard._telemetry.pybreaker import Listeners, Mirror


class Engines:
    """A guard's engines, held weakly since some apps make one per event loop or per tenant."""

    def __init__(
        self,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        on_change: Callable[[str, str, State], None],
        on_commit: Callable[[], None],
        on_use: Callable[[], None],
        ledger: Callable[[str], SharedLedger],
    ) -> None:
        """`on_use` is called when an engine for a database server comes into use.

        `ledger` returns the fleet's ledger for a database.
        """
        self._ledger = ledger
        self.listeners = Listeners()
        self.expected = False
        """The guard has been given an engine, or will adopt the engines that the app uses."""
        self._clock = clock
        self._flags = flags
        self._on_change = on_change
        self._supervisors = [Supervisor(f"dbguard-{x}", clock) for x in ("supervisor", "cancels")]
        self._services = Services(self._supervisors[0], self._supervisors[1], on_use, on_commit)
        self._needed = flags.mode != "off"
        """Whether the hooks are in place. A guard that starts as `off` leaves the engines alone."""
        self._caches = False
        flags.on_change.append(lambda: None if flags.mode == "off" else self.install())
        self._reserves: weakref.WeakKeyDictionary[Hooks, int | None] = weakref.WeakKeyDictionary()
        self._all: tuple[weakref.ref[Hooks], ...] = ()
        """The keys of `_reserves`, as a tuple that can be read without the lock."""
        self._passed_over: weakref.WeakSet[object] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._any_critical = False
        self._adopt: Callable[[Engine], None] | None = None
        self._undo = contextlib.ExitStack()

    def attach(
        self, engine: Engine, capacity: int | None, reserve: int | None, name: str | None
    ) -> None:
        with self._lock:
            if (hooks := hooks_of(engine)) is not None:
                if hooks in self._reserves:
                    return
                raise ValueError(
                    f'engine "{hooks.name}" already has another Guard; close() that one first'
                )
            if not self._can_guard(engine):
                return
            name = unique(name or self._free_name(engine), ["redis", *(h.name for h in self.all())])
            capacity = _capacity(engine, name, capacity)
            if reserve is not None and reserve >= capacity and pools.can_run_out(engine.pool):
                raise ValueError(
                    f'reserve must be less than the {capacity} connections of "{name}", '
                    f"not {reserve}"
                )
            report = self.reporter(name)
            timeout = pools.timeout(engine.pool)
            admission = Admission(name, capacity, timeout, self._clock, self._flags, report)
            ledger = partial(self._ledger, digest(identity_of(engine)))
            hooks = Hooks(engine, admission, ledger, self._services)
            self._reserves[hooks], self.expected = reserve, True
            self._all = tuple(map(weakref.ref, self._reserves))
            self._divide(hooks)
            for each in self._reserves:
                each.door.alone = len(self._reserves) == 1 and self._adopt is None
            if self._needed:
                hooks.install()

    def install(self) -> None:
        """Put the hooks in place, for another mode, a job or an invalidation. They then stay."""
        if self._needed:
            return
        with self._lock:
            self._needed = True
            for hooks in self.all():
                hooks.install()
            if self._caches:
                self.follow_sessions()
            if self._adopt is not None:
                self._undo.callback(adopt_all(self._adopt))

    def follow_sessions(self) -> None:
        with self._lock:
            self._caches = True
            if self._needed:
                sessions.follow_sessions(self)

    def adopt_all(self, capacity: int | None, reserve: int | None) -> None:
        with self._lock:
            if self._adopt is None:
                adopt = partial(self._adopt_one, capacity, reserve)
                if self._needed:
                    self._undo.callback(adopt_all(adopt))
                self._adopt, self.expected = adopt, True

    def _adopt_one(self, capacity: int | None, reserve: int | None, engine: Engine) -> None:
        """Attach an engine during a checkout. A failure is logged, so the checkout goes on."""
        if engine.dialect in self._passed_over or hooks_of(engine) is not None:
            return
        bound = pools.bound(engine.pool)
        try:
            self.attach(
                engine, min(capacity, bound) if capacity and bound else capacity, reserve, None
            )
        except ValueError as error:
            self._passed_over.add(engine.dialect)
            logger.warning("An engine is left unguarded: %s", error)

    def divide(self, *, any_critical: bool) -> None:
        with self._lock:
            self._any_critical = any_critical
            for hooks in self.all():
                self._divide(hooks)

    def sheds(self, lane: LaneSpec, or_queues: bool) -> bool:
        return any(hooks.admission.sheds(lane, or_queues) for hooks in self.all())

    def first(self) -> Engine | None:
        return next(filter(None, (hooks.engine() for hooks in self.all())), None)

    def first_door(self) -> Door | None:
        """The door of the first sync engine, where waiting at a checkout would take a thread."""
        return next((hooks.door for hooks in self.all() if hooks.blocking and hooks.gated), None)

    def held(self, owner: int | None = None) -> list[Permit]:
        found: list[Permit] = []
        for each in self._all:
            if (hooks := each()) is not None and hooks.admission.gate.running:
                owner = owner or own_owner()
                found += [permit for permit in hooks.admission.permits() if permit.owner == owner]
        return found

    def end_session(self, name: str, blocker: Blocker, loop: AbstractEventLoop) -> Future[bool]:
        for hooks in self.all():
            if hooks.name == name:
                return hooks.server.end_session(blocker, loop)
        raise ValueError(f'The worker that answered has no engine "{name}", so nothing was done.')

    def gates(self) -> Iterator[Gate]:
        return (hooks.admission.keep_up() for hooks in self.all())

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for supervisor in self._supervisors:
            supervisor.after_fork()
        for hooks in self.all():
            hooks.after_fork()

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()
        with self._lock:
            self._needed = True  # So that nothing is put in place any more.
            self._undo.close()
            sessions.stop_following(self)
            for hooks in self.all():
                hooks.remove()
            self._reserves.clear()
            self._all = ()

    def all(self) -> list[Hooks]:
        return [hooks for each in self._all if (hooks := each()) is not None]

    def _can_guard(self, engine: Engine) -> bool:
        """Check for the private names that dbguard needs, and log what is lost without one."""
        line = "SQLAlchemy %s lacks %s, so %s. Install a version that dbguard's requirements allow."
        if missing := private.missing_for_keys(engine.pool):
            lost = "workers share no cached result that was loaded through a session"
            logger.warning(line, sa.__version__, ", ".join(missing), lost)
        if missing := private.missing_for_gate(engine.pool):
            lost = "an engine is left unguarded: it has no queue, deadlines, cancels or diagnosis"
            logger.warning(line, sa.__version__, ", ".join(missing), lost)
            self._passed_over.add(engine.dialect)
        return not missing

    def _free_name(self, engine: Engine) -> str:
        """The database's name, plus the host or the driver if another engine has that name."""
        name = _name_of(engine)
        other = next((hooks.engine() for hooks in self.all() if hooks.name == name), None)
        if other is None:
            return name
        if (place := _place_of(engine)) != _place_of(other):
            return f"{name}@{place}"
        return name if engine.driver == other.driver else f"{name}+{engine.driver}"

    def _divide(self, hooks: Hooks) -> None:
        gate, given = hooks.admission.gate, self._reserves[hooks]
        # Only critical work needs a reserve, and the reserve never takes the whole pool.
        gate.reserve = min(1 if given is None else given, gate.size - 1) * self._any_critical
        gate.reserve_is_fixed = given is not None

    def reporter(self, name: str) -> OnChange:
        """A callback that passes breaker changes of an engine, or of Redis, to all listeners."""
        mirror = Mirror(name, self.listeners)

        def report(lane: str, state: State, cause: str) -> None:
            self._on_change(name, lane, state)
            mirror.change(lane, state, cause)

        return report


def _name_of(engine: Engine) -> str:
    """The database's name or file name. The rest of the URL may hold credentials."""
    name = re.split(r"[/\\]", engine.url.database or "")[-1]
    return name if re.fullmatch(r"[\w.-]+", name) else engine.dialect.name


def _place_of(engine: Engine) -> str:
    url = engine.url
    if engine.dialect.name == "sqlite":
        return printable(os.path.basename(os.path.dirname(identity_of(engine))))
    host = url.host or url.query.get("host") or "localhost"
    return printable(host) + port_of(engine)


def _capacity(engine: Engine, name: str, capacity: int | None) -> int:
    if not pools.can_run_out(engine.pool):
        return 1
    bound = pools.bound(engine.pool)
    if capacity is None and bound is None:
        raise ValueError(
            f'the {type(engine.pool).__name__} of "{name}" has no bound, so pass capacity=, '
            "the most connections that this process should open"
        )
    if capacity is not None and bound is not None and capacity > bound:
        raise ValueError(
            f'capacity must be at most the {bound} connections that the pool of "{name}" allows, '
            f"not {capacity}"
        )
    return capacity or bound or 1
