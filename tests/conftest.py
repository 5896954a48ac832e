import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from hypothesis import settings
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard
from tests.servers import MariaDB, PostgreSQL, Redis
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
    monkeypatch.setattr("dbguard._guard.monotonic", clock := Clock())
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


def running(server):
    if server.missing():
        message = f"needs Debian's {server.package}, or `make test` to install it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    with server() as started:
        yield started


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
    monkeypatch.setattr("dbguard._redis.address.ANSWERS_WITHIN", 2.0)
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
