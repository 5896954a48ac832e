"""A guard's engines, their gates, and how many connections each keeps in reserve."""

import contextlib
import os
import re
import threading
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import sqlalchemy as sa
from sqlalchemy.engine import Engine

from dbguard._admission.admission import Admission, OnChange
from dbguard._admission.door import Door
from dbguard._admission.permit import Permit
from dbguard._core.context import own_owner
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import logger, printable
from dbguard._core.policy import LaneSpec
from dbguard._core.settings import unique
from dbguard._core.tags import digest
from dbguard._database import pools, private, sessions
from dbguard._database.budget import Board
from dbguard._database.everywhere import adopt_all
from dbguard._database.hooks import Hooks, hooks_of
from dbguard._database.identity import identity_of, port_of
from dbguard._database.replicas import Replica
from dbguard._database.server import Services
from dbguard._database.servers.kinds import BY_DIALECT
from dbguard._database.supervisor import Supervisor
from dbguard._monitoring.snapshot import Blocker
from dbguard._shared.store import Store
from dbguard._telemetry.pybreaker import Listeners, Mirror


class Engines:
    """A guard's engines, held weakly since some apps make one per event loop or per tenant."""

    def __init__(
        self,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        on_commit: Callable[[], None],
        on_use: Callable[[], None],
        store: Store,
    ) -> None:
        """`on_use` is called when an engine for a database server comes into use."""
        self._store = store
        self.listeners = Listeners()
        self.expected = False
        """The guard has been given an engine, or will adopt the engines that the app uses."""
        self._clock = clock
        self._flags = flags
        self._services = Services(Supervisor(clock), {}, self.all, on_use, on_commit)
        self._needed = flags.mode != "off"
        """Whether the hooks are in place. A guard that starts as `off` leaves the engines alone."""
        self._caches = False
        flags.on_change.append(lambda: None if flags.mode == "off" else self.install())
        self._by_name = weakref.WeakValueDictionary[str, Hooks]()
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
                if self._by_name.get(hooks.name) is hooks:
                    return
                raise ValueError(
                    f'engine "{hooks.name}" already has another Guard; close() that one first'
                )
            if not self._can_guard(engine):
                return
            name = unique(name or self._free_name(engine), ["redis", *self._by_name])
            capacity = _capacity(engine, name, capacity)
            if reserve is not None and reserve >= capacity and pools.can_run_out(engine.pool):
                raise ValueError(
                    f'reserve must be less than the {capacity} connections of "{name}", '
                    f"not {reserve}"
                )
            report = self.reporter(name)
            timeout = pools.timeout(engine.pool)
            admission = Admission(name, capacity, timeout, self._clock, self._flags, report)
            board = Board(self._store, f"demand:{digest(identity_of(engine))}")
            hooks = Hooks(engine, admission, board, self._services)
            self._by_name[name], hooks.reserve, self.expected = hooks, reserve, True
            self._divide(hooks)
            first = next(iter(self._by_name.values()))  # Only that one can have been alone.
            first.door.alone = hooks.door.alone = first is hooks and self._adopt is None
            if self._needed:
                hooks.install()

    def follow(self, engine: Engine, primary: Engine, max_lag: float) -> None:
        """Make one attached engine the replica of another."""
        with self._lock:
            own, first = hooks_of(engine), hooks_of(primary)
            if own and first and own.server.watched and first.server.watched:
                if not own.server.replicas:
                    replica = Replica(own, first, max_lag, self._services.supervisor)
                    own.server.replicas.append(replica)
                    first.server.replicas.append(replica)
                    own.server.asleep = first.server.asleep = True
            elif own and own.dialect != "sqlite":
                logger.warning(
                    'The lag of "%s" cannot be measured on its database or pool.', own.name
                )

    def check_pair(self, engine: Engine, primary: Engine) -> None:
        """Raise `ValueError` unless `engine` can be a replica of `primary`."""
        own, first = (x.server.replicas if x else [] for x in map(hooks_of, (engine, primary)))
        kinds = {BY_DIALECT.get(each.dialect.name) for each in (engine, primary)}
        if engine.dialect is primary.dialect or len(kinds) > 1:
            raise ValueError("replica_of must be another engine, for the same kind of database")
        if any(each.primary is not hooks_of(primary) for each in (*own, *first)):
            raise ValueError("replica_of must be no replica itself, and a replica has one primary")

    def detach(self, engine: Engine) -> None:
        with self._lock:
            self._passed_over.add(engine.dialect)
            if (hooks := hooks_of(engine)) is not None and self._by_name.get(hooks.name) is hooks:
                del self._by_name[hooks.name]
                hooks.remove()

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
        for each in self._services.in_use.copy():
            if (hooks := each()) is not None and hooks.admission.gate.running:
                owner = owner or own_owner()
                found += [permit for permit in hooks.admission.permits() if permit.owner == owner]
        return found

    def end_session(self, name: str, blocker: Blocker, loop: AbstractEventLoop) -> Future[bool]:
        if (hooks := self._by_name.get(name)) is not None:
            return hooks.server.end_session(blocker, loop)
        raise ValueError(f'The worker that answered has no engine "{name}", so nothing was done.')

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._services.supervisor.after_fork()
        for hooks in self.all():
            hooks.after_fork()

    def close(self) -> None:
        self._services.supervisor.close()
        with self._lock:
            self._needed = True  # So that nothing is put in place any more.
            self._undo.close()
            sessions.stop_following(self)
            for hooks in self.all():
                hooks.remove()
            self._by_name.clear()

    def all(self) -> list[Hooks]:
        return [hooks for each in self._by_name.valuerefs() if (hooks := each()) is not None]

    def in_use(self) -> list[Hooks]:
        """Those with a recent checkout, and their replicas. Others must cost no periodic work."""
        used = [hooks for each in self._services.in_use.copy() if (hooks := each()) is not None]
        return [*dict.fromkeys([*used, *(x.own for each in used for x in each.server.replicas)])]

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
        if (hooks := self._by_name.get(name)) is None or (other := hooks.engine()) is None:
            return name
        if (place := _place_of(engine)) != _place_of(other):
            return f"{name}@{place}"
        return name if engine.driver == other.driver else f"{name}+{engine.driver}"

    def _divide(self, hooks: Hooks) -> None:
        gate, given = hooks.admission.gate, hooks.reserve
        # Only critical work needs a reserve, and the reserve never takes the whole pool.
        gate.reserve = min(1 if given is None else given, gate.size - 1) * self._any_critical
        gate.reserve_is_fixed = given is not None

    def reporter(self, name: str) -> OnChange:
        """A callback that passes breaker changes of an engine, or of Redis, to all listeners."""
        self.listeners.mirrors[name] = mirror = Mirror(name, self.listeners)
        return mirror.change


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
