"""How long a statement outlives its deadline in the server's process list, and what one costs.

A `BaseHTTPMiddleware` is in the stack. The time counts from before the request is sent.
"""

import asyncio
import itertools
import logging
import sys
from statistics import median
from time import perf_counter

import sqlalchemy as sa
from prometheus_client import CollectorRegistry
from rich import box
from rich.console import Console
from rich.table import Table
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard
from tests.drivers import ASYNC, USUAL, DriverShop
from tests.servers import MariaDB, PostgreSQL

DEADLINE, GONE_WITHIN, TRIALS = 0.2, 0.1, 10
RUNAWAYS = {
    PostgreSQL: (
        "SELECT count(*) FROM (SELECT generate_series(1, 9999999999)) AS runaway",
        "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query ~ 'runaway$'",
    ),
    MariaDB: (
        "SELECT count(md5(seq)) FROM seq_1_to_9999999999 AS runaway",
        "SELECT count(*) FROM information_schema.processlist WHERE info RLIKE 'runaway$'",
    ),
}


def seen_gone(watcher, listed):
    gives_up = perf_counter() + 10
    for wanted in (1, 0):
        while watcher.exec_driver_sql(listed).scalar() != wanted and perf_counter() < gives_up:
            pass
    return perf_counter()


async def measure(server, driver):
    runaway, listed = RUNAWAYS[type(server)]
    engine = (create_async_engine if driver in ASYNC else sa.create_engine)(server.url(driver))
    shop = DriverShop(engine, Guard(engine, registry=CollectorRegistry()), None)
    shop.page(runaway, deadline=DEADLINE)
    for path, deadline in (("/with", 30), ("/without", None)):
        shop.app.get(path)(shop.query)
        shop.guard.protect(path, deadline=deadline)
    shop.app.middleware("http")(lambda request, call_next: call_next(request))

    async def timed(path):
        began = perf_counter()
        await shop.get(path)
        return perf_counter() - began

    added = median([await timed("/with") - await timed("/without") for _ in range(500)])
    late, watching = [], sa.create_engine(server.url(), isolation_level="AUTOCOMMIT")
    with watching.connect() as watcher:
        for _ in range(TRIALS):
            began = perf_counter()
            gone, _ = await asyncio.gather(
                asyncio.to_thread(seen_gone, watcher, listed), shop.read()
            )
            late.append(gone - began - DEADLINE)
    watching.dispose()
    await shop.close()
    await (engine.dispose() if driver in ASYNC else asyncio.to_thread(engine.dispose))
    return median(late), max(late), added


def main():
    logging.disable()
    columns = ("Driver", "Gone after, median ms", "Slowest ms", "Added to a request, µs")
    table, worst = Table(*columns, box=box.MARKDOWN), 0
    with PostgreSQL() as postgresql, MariaDB() as mariadb:
        pairs = itertools.product([postgresql], USUAL[0]), itertools.product([mariadb], USUAL[1])
        for server, driver in itertools.chain(*pairs):
            usual, slowest, added = asyncio.run(measure(server, driver))
            table.add_row(
                driver, f"{usual * 1e3:.0f}", f"{slowest * 1e3:.0f}", f"{added * 1e6:.0f}"
            )
            worst = max(worst, slowest)
    Console(width=120).print(table)
    return int(worst > GONE_WITHIN)


if __name__ == "__main__":
    sys.exit(main())
