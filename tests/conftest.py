import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from hypothesis import settings
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard
from tests.drivers import ASYNC, MARIADB, POSTGRESQL, DriverShop
from tests.servers import MariaDB, PgBouncer, PostgreSQL, Redis
from tests.support import Shop, Style, age_entries

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Clock:
    """Real time until it is stopped, plus whatever a test skips."""

    skipped = 0.0
    stopped_at = None

    def __init__(self):
        self.listeners = []

    def __call__(self):
        return (self.stopped_at or time.monotonic()) + self.skipped

    def stop(self):
        self.stopped_at = time.monotonic()

    def skip(self, seconds):
        self.skipped += seconds
        for listener in self.listeners:
            listener(seconds)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("dbguard._core.clock.monotonic", clock := Clock())
    return clock


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def new_guard(clock, registry):
    guards = []

    def new(*engines, **options):
        guards.append(Guard(*engines, registry=registry, **options))
        return guards[-1]

    yield new
    for guard in guards:
        guard.close()


@pytest.fixture
def sync_engine(tmp_path):
    engines = []

    def new(size=5, url=f"sqlite:///{tmp_path}/shop.db", **options):
        bound = {} if size is None else {"pool_size": size, "max_overflow": 0}
        engines.append(sa.create_engine(url, **bound | options))
        return engines[-1]

    yield new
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
    monkeypatch.setattr("dbguard._adapters.redis.address.ANSWERS_WITHIN", 2.0)
    server = request.getfixturevalue("shared_redis")
    server.execute("FLUSHALL")
    clock = request.getfixturevalue("clock")
    clock.listeners.append(lambda seconds: age_entries(server, seconds))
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
            engine = (async_engine if driver in ASYNC else sync_engine)(url=url, **options)
            shop = DriverShop(engine, new_guard(engine, **guard or {}), registry)
            shops.push_async_callback(shop.close)
            return shop

        yield new
