"""A shop that works alike on every driver."""

import os

from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.concurrency import run_in_threadpool

from tests.support import ONE, Shop, gate_of

ASYNC = ("asyncpg", "psycopg_async", "aiomysql", "asyncmy", "aiosqlite")
USUAL = (
    ("asyncpg", "psycopg", "psycopg_async", "psycopg2"),
    ("pymysql", "aiomysql", "asyncmy"),
    ("pysqlite", "aiosqlite"),
)
OTHERS = (
    ("pg8000", "psycopg2cffi"),
    ("mysqldb", "mysqlconnector", "mariadbconnector", "cymysql"),
    ("pysqlcipher",),
)
POSTGRESQL, MARIADB, SQLITE = (usual + others for usual, others in zip(USUAL, OTHERS, strict=True))
TESTED = sum(OTHERS if os.environ.get("DRIVERS") == "others" else USUAL, ())
"""`make test-drivers` runs the others."""
TYPICAL = {"asyncpg", "psycopg", "pymysql", "aiomysql", "pysqlite", "aiosqlite"}
"""A sync and an async driver for each database. `make test` leaves the rest to `make sweep`."""


def sqlite_url(driver, folder):
    key = ":secret@" * (driver == "pysqlcipher")
    return f"sqlite+{driver}://{key}/{folder}/shop.db"


class DriverShop(Shop):
    async def run(self, function):
        """Calls `function` with a connection, as an endpoint of the driver's kind would."""
        if isinstance(self.engine, AsyncEngine):
            async with self.engine.connect() as connection:
                return await connection.run_sync(function)

        def blocking():
            with self.engine.connect() as connection:
                return function(connection)

        return await run_in_threadpool(blocking)

    async def query(self):
        return await self.run(lambda connection: connection.scalar(ONE))

    def page(self, *statements, **options):
        @self.app.get("/page")
        @self.guard.protect(fallback="fallback", **options)
        async def page():
            await self.run(lambda connection: [connection.exec_driver_sql(s) for s in statements])
            return "real"

    async def read(self):
        return (await self.get("/page")).json()


def tripped(shop):
    gate = gate_of(shop.engine)
    lanes = [lane.spec.name for lane in gate.lanes.values() if not lane.breaker.closed]
    return lanes if gate.breaker.closed else ["engine", *lanes]
