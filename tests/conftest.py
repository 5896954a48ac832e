import contextlib
import gc
import inspect
import os
import sqlite3
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from hypothesis import settings
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard
from tests.clock import Clock
from tests.drivers import ASYNC, MARIADB, POSTGRESQL, TESTED, TYPICAL, DriverShop
from tests.install_servers import advice, missing_packages
from tests.servers import MariaDB, PgBouncer, PostgreSQL, Redis, Server
from tests.support import Shop, Style
from tests.virtual_time import VirtualTime

SERVER_FIXTURES = {"postgresql", "mariadb", "shared_redis", "redis_server"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(obj):
    """Has anyio run every async test. Its `anyio_mode` setting is newer than its floor."""
    if inspect.iscoroutinefunction(obj) and obj.__name__.startswith("test_"):
        pytest.mark.usefixtures("anyio_backend")(obj)
    return (yield)


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def pytest_itemcollected(item):
    """Marks the tests whose fixtures or driver show that they need a server."""
    driver = parameter(item, "driver")
    if driver in POSTGRESQL + MARIADB or SERVER_FIXTURES.intersection(item.fixturenames):
        item.add_marker("server")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if parameter(item, "driver") in (None, *TESTED)]
    leave_to_sweep(items, "seed", keep=lambda seeds: {min(seeds), max(seeds)})
    leave_to_sweep(items, "driver", keep=lambda drivers: drivers & TYPICAL or drivers)


def leave_to_sweep(items, name, keep):
    """Marks each test's cases as `sweep`, but for the values of the parameter that `keep` picks."""
    tests = defaultdict(list)
    for item in items:
        if parameter(item, name) is not None:
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        kept = keep({parameter(case, name) for case in cases})
        for case in cases:
            if parameter(case, name) not in kept:
                case.add_marker("sweep")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection goes through every module and every test.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    if "skipped" in terminalreporter.stats and (packages := missing_packages()):
        terminalreporter.write_line(advice(packages), yellow=True)


@pytest.fixture
def anyio_backend(virtual_time):
    """The loop is made after virtual time is installed, and closed before that ends."""
    return "asyncio"


@pytest.fixture(autouse=True)
def virtual_time(request):
    """None for a test that deals with other processes, since their time is real."""
    if any(map(request.node.get_closest_marker, ("server", "real_time"))):
        yield None
    else:
        with VirtualTime().installed() as virtual_time:
            yield virtual_time


@pytest.fixture(autouse=True)
def clock(monkeypatch, virtual_time):
    monkeypatch.setattr("dbguard._core.clock.monotonic", clock := Clock(virtual_time))
    return clock


@pytest.fixture(autouse=True)
def untraced(request, monkeypatch):
    """Requests take a longer way once any module has imported the SDK, as some tests do."""
    if not hasattr(request.module, "TracerProvider"):
        monkeypatch.setattr("dbguard._telemetry.opentelemetry.active", bool)


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def new_guard(registry):
    guards = []

    def new(*engines, **options):
        guards.append(Guard(*engines, registry=registry, **{"per": None} | options))
        return guards[-1]

    yield new
    for guard in guards:
        guard.close()


@pytest.fixture(scope="session")
def sqlite_connections():
    """`dispose` cannot close one that a load or a ping still has, or has yet to open."""
    yield (connections := [])
    for connection in connections:
        with contextlib.suppress(sqlite3.ProgrammingError):  # It belongs to another thread.
            connection.close()


@pytest.fixture
def sync_engine(tmp_path, sqlite_connections):
    engines = []

    def new(size=5, url=f"sqlite:///{tmp_path}/shop.db", **options):
        bound = {} if size is None else {"pool_size": size, "max_overflow": 0}
        engines.append(engine := sa.create_engine(url, **bound | options))
        if engine.dialect.name == "sqlite":
            sa.event.listen(engine.pool, "connect", lambda new, _: sqlite_connections.append(new))
        return engines[-1]

    yield new
    if any(engine.dialect.name != "sqlite" for engine in engines):
        deadline = time.monotonic() + 3  # `dispose` cannot close a connection that a ping has.
        for ping in (each for each in threading.enumerate() if each.name == "dbguard-ping"):
            with contextlib.suppress(RuntimeError):  # It is only starting.
                ping.join(max(0, deadline - time.monotonic()))
    for engine in engines:
        engine.dispose()


@pytest.fixture
async def async_engine(tmp_path):
    engines = []

    def new(size=5, url=f"sqlite+aiosqlite:///{tmp_path}/shop.db", **options):
        bound = {} if size is None else {"pool_size": size, "max_overflow": 0}
        engines.append(create_async_engine(url, **bound | options))
        return engines[-1]

    yield new
    for engine in engines:
        await engine.dispose()


@pytest.fixture
def guard_options():
    return {}


@pytest.fixture
async def shop(async_engine, new_guard, registry, guard_options):
    """A guarded FastAPI app on a pool of 5, to which each test adds its routes."""
    engine = async_engine(pool_timeout=0.3)
    shop = Shop(engine, new_guard(engine, **guard_options), registry)
    yield shop
    await shop.close()


def need(server):
    if server.missing():
        message = f"needs Debian's {server.package}, or `make test` to install it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


@pytest.fixture(autouse=True)
def only_marked_tests_start_servers(request, monkeypatch):
    """Otherwise `make check` would fail, but only on a machine without the servers."""
    if not request.node.get_closest_marker("server"):
        monkeypatch.setattr(Server, "__enter__", lambda _: pytest.fail("needs the mark `server`"))


def running(server):
    need(server)
    with server() as started:
        yield started


@pytest.fixture
def pgbouncer(postgresql):
    need(PgBouncer)
    with contextlib.ExitStack() as started:
        yield lambda *settings: started.enter_context(PgBouncer(postgresql, *settings))


@pytest.fixture(autouse=True)
def job_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("DBGUARD_JOB_DIR", str(tmp_path / "jobs"))
    return tmp_path / "jobs"


@pytest.fixture(scope="session")
def postgresql():
    yield from running(PostgreSQL)


@pytest.fixture(scope="session")
def mariadb():
    yield from running(MariaDB)


@pytest.fixture(scope="session")
def shared_redis():
    yield from running(Redis)


@pytest.fixture
def redis_server():
    """One that the test may break."""
    yield from running(Redis)


@pytest.fixture(params=["local", pytest.param("redis", marks=pytest.mark.server)])
def store(request, monkeypatch):
    """A guard's options for either store."""
    if request.param == "local":
        return {}
    # On a busy test machine a slow answer is no outage.
    monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)
    server = request.getfixturevalue("shared_redis")
    server.execute("FLUSHALL")
    return {"redis": server.url()}


@pytest.fixture(params=["tasks", "threads"])
async def style(request):
    with ThreadPoolExecutor(300) as threads:
        style = Style(threads if request.param == "threads" else None)
        yield style
        style.go.set()


@pytest.fixture(params=POSTGRESQL + MARIADB)
def driver(request):
    return request.param


@pytest.fixture
def server(request, driver):
    return request.getfixturevalue("postgresql" if driver in POSTGRESQL else "mariadb")


@pytest.fixture
async def open_shop(driver, sync_engine, async_engine, new_guard, registry):
    async with contextlib.AsyncExitStack() as shops:

        def new(url, guard=None, **options):
            if driver == "pysqlcipher":
                options |= {"poolclass": sa.QueuePool, "connect_args": {"check_same_thread": False}}
            engine = (async_engine if driver in ASYNC else sync_engine)(url=url, **options)
            shop = DriverShop(engine, new_guard(engine, **guard or {}), registry)
            shops.push_async_callback(shop.close)
            return shop

        yield new
