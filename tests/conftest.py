import os
import time

import pytest
import sqlalchemy as sa
from hypothesis import settings
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard
from tests.servers import MariaDB, PostgreSQL
from tests.support import Shop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Clock:
    """Real time until it is stopped, plus whatever a test skips."""

    skipped = 0.0
    stopped_at = None

    def __call__(self):
        return (self.stopped_at or time.monotonic()) + self.skipped

    def stop(self):
        self.stopped_at = time.monotonic()

    def skip(self, seconds):
        self.skipped += seconds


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
async def shop(async_engine, new_guard, registry):
    """A guarded FastAPI app on a pool of 5, to which each test adds its routes."""
    engine = async_engine(pool_timeout=0.3)
    shop = Shop(engine, new_guard(engine), registry)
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
