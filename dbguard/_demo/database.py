"""The shop's database: where it is, and the tables that the demo makes in it."""

import asyncio
import contextlib
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from dbguard._demo.server import DemoError

CITIES = 100
"""Each has a cached home page. There are far more than the pool can load at once."""
POOL = 10
LISTS = 6
"""How many routes read the table that gets locked, so that no single route is the culprit."""
_NAP = 0.02
"""On SQLite a slow statement sleeps in steps of this many seconds, so it can be cancelled."""
_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mariadb": "mysql+aiomysql",
    "mysql": "mysql+aiomysql",
}


def tables(prefix: str) -> tuple[sa.Table, sa.Table, sa.Table]:
    """The products, the orders and the reviews."""
    metadata = sa.MetaData()
    return (
        sa.Table(
            f"{prefix}_products",
            metadata,
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("city", sa.Integer),
            sa.Column("name", sa.String(40)),
        ),
        sa.Table(
            f"{prefix}_orders",
            metadata,
            sa.Column("id", sa.Integer, primary_key=True),
            sa.Column("product", sa.Integer),
        ),
        sa.Table(f"{prefix}_reviews", metadata, sa.Column("id", sa.Integer, primary_key=True)),
    )


def connect(url: str) -> AsyncEngine:
    engine = create_async_engine(url, pool_size=POOL, max_overflow=0)
    if engine.dialect.name == "sqlite":

        @sa.event.listens_for(engine.sync_engine, "connect")
        def prepare(connection: Any, _: object) -> None:
            connection.create_function("sleep", 1, time.sleep)
            connection.cursor().execute("PRAGMA journal_mode = WAL")
            connection.cursor().execute("PRAGMA synchronous = OFF")

    return engine


def sleep(engine: AsyncEngine, seconds: float) -> sa.Executable:
    """Stands in for an expensive join, without taking the processor from the demo's clients."""
    if engine.dialect.name == "sqlite":
        return sa.text(
            "WITH RECURSIVE naps(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM naps WHERE n < :naps) "
            "SELECT count(sleep(:nap + 0 * n)) FROM naps"
        ).bindparams(naps=round(seconds / _NAP), nap=_NAP)
    function = sa.func.pg_sleep if engine.dialect.name == "postgresql" else sa.func.sleep
    return sa.select(function(seconds))


async def alter_behind_a_reader(engine: AsyncEngine, table: sa.Table) -> None:
    """Every later read of `table` queues behind the `ALTER`, for as long as this runs."""
    other = create_async_engine(engine.url, poolclass=sa.NullPool)
    async with other.connect() as reader, other.connect() as migration:
        await reader.execute(table.select())
        await migration.execute(
            sa.text(f"ALTER TABLE {table.name} ADD COLUMN note_{secrets.token_hex(4)} int")
        )


@contextlib.contextmanager
def prepared(given: str | None) -> Iterator[tuple[str, str]]:
    """Yields a URL, and the prefix of the demo's tables, which are dropped afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite+aiosqlite:///{Path(folder, 'shop.db')}" if given is None else _url(given)
        prefix = f"dbguard_demo_{secrets.token_hex(4)}"
        products, *_ = tables(prefix)
        rows = [{"city": n % CITIES, "name": f"Product {n}"} for n in range(5 * CITIES)]
        _run(url, "connect to the database", lambda _: None)
        try:
            _run(url, "create the demo's tables", products.metadata.create_all)
            _run(url, "fill the demo's tables", lambda c: c.execute(products.insert(), rows))
            yield url, prefix
        finally:
            _run(url, f"remove the tables {prefix}_*", products.metadata.drop_all)


def _url(given: str) -> str:
    try:
        url = sa.make_url(given.strip())
        driver = _DRIVERS[url.get_backend_name().lower()]
    except (sa.exc.ArgumentError, KeyError, ValueError):
        raise DemoError(
            "--database-url must look like postgresql://user:password@host/database or "
            "mariadb://user:password@host/database. Leave it out to use SQLite."
        ) from None
    url = url.set(drivername=driver, database=url.database and url.database.rstrip("/"))
    return url.render_as_string(hide_password=False)


def _run(url: str, what: str, step: Callable[[sa.Connection], object]) -> None:
    async def run() -> None:
        engine = connect(url)
        try:
            async with asyncio.timeout(20), engine.begin() as connection:
                await connection.run_sync(step)
        finally:
            await engine.dispose()

    try:
        asyncio.run(run())
    except sa.exc.DBAPIError as error:
        raise DemoError(f"could not {what}: {str(error.orig).splitlines()[0]}") from None
    except (OSError, TypeError) as error:  # A time-out, or an option that the driver lacks.
        raise DemoError(f"could not {what}: {str(error) or 'no answer'}") from None
