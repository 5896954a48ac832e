"""Checks what several workers do together, and that memory stays bounded."""

import argparse
import asyncio
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from time import monotonic, sleep

import psutil
import sqlalchemy as sa
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.rig import Rig
from dbguard import Guard
from dbguard._demo.traffic import Traffic
from tests.servers import PostgreSQL, Redis

MB = 1 << 20
LOADS = "SELECT pid, query_start FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


async def stampede(rig, addresses, paths):
    """Sends all at once, and returns the results and what the server was seen to run."""
    traffic, seen = Traffic(addresses, 30), []
    watcher = sa.create_engine(rig.database.url(), isolation_level="AUTOCOMMIT")
    async with traffic.session:
        await traffic.send_to_all("POST", "/feed-cost/slow")
        traffic.results.clear()
        requests = asyncio.gather(*(traffic.send("", "GET", path, 0) for path in paths))

        def watch():
            with watcher.connect() as connection:
                while not requests.done() or not seen or seen[-1]:
                    seen.append(connection.exec_driver_sql(LOADS).all())
                    sleep(0.005)

        await asyncio.gather(requests, asyncio.to_thread(watch))
    watcher.dispose()
    return traffic.results, seen


def one_key(style):
    with Rig(style, redis=True, ttl=60) as rig:
        results, seen = uvloop.run(stampede(rig, rig.start_workers(4), ["/feed/1"] * 1000))
    loads = len({tuple(row) for rows in seen for row in rows})
    real = sum(result.status == 200 and not result.degraded for result in results)
    return loads == 1, f"{loads} load, {real} real answers"


def many_keys(style):
    with Rig(style, redis=True, ttl=60) as rig:
        rig.environment["SHOP_LIMIT"] = "8"
        paths = [f"/feed/{city}" for city in range(1000)]
        results, seen = uvloop.run(stampede(rig, rig.start_workers(8), paths))
    most, answered = max(map(len, seen)), sum(result.status == 200 for result in results)
    return most <= 8, f"at most {most} at once under a limit of 8; {answered} answered"


def apart(function, *arguments):
    """Runs in a new process, whose memory then says something."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def growth_since(before):
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / MB


def cached_clock(guard):
    return guard.cached(60, per=None, tags="clock")(lambda: monotonic())


def invalidate_repeatedly(url, pipe):
    guard = Guard(redis=url)
    while pipe.recv():
        pipe.send(monotonic())
        guard.invalidate("clock")


def invalidation():
    with Redis() as redis:
        spawning = multiprocessing.get_context("spawn")
        here, there = spawning.Pipe()
        other = spawning.Process(target=invalidate_repeatedly, args=(redis.url(), there))
        other.start()
        clock, delays = cached_clock(guard := Guard(redis=redis.url())), []
        for _ in range(301):
            old = clock()
            here.send(True)
            sent = here.recv()
            while clock() == old and monotonic() < sent + 5:
                sleep(0.0002)
            delays.append((monotonic() - sent) * 1000)
        here.send(False)
        other.join()
        guard.close()
    del delays[0]  # It includes connecting.
    return max(delays) <= 50, f"median {median(delays):.1f} ms, slowest {max(delays):.1f} ms"


def build_filter(database_url, redis_url):
    guard = Guard(sa.create_engine(database_url), redis=redis_url)
    select = sa.select(sa.column("id", sa.Integer)).select_from(sa.table("many"))
    keys = guard.known_keys("many", select)
    before, began = psutil.Process().memory_info().rss, monotonic()
    while not (keys.ready and keys._kept._pointer) and monotonic() < began + 300:
        sleep(0.05)
    passed = sum(keys._kept.doubt(-n) is None for n in range(1, 100_001)) / 100_000
    return monotonic() - began, growth_since(before), passed


def ten_million_keys():
    with PostgreSQL() as database, Redis() as redis:
        database.execute("CREATE UNLOGGED TABLE many AS SELECT generate_series(1, 10000000) id")
        built, copied = (apart(build_filter, database.url(), redis.url()) for _ in range(2))
    return built[1] < 100, (
        f"built in {built[0]:.0f} s and {built[1]:.0f} MB, copied by the next worker in "
        f"{copied[0]:.1f} s; {built[2]:.2%} of absent keys pass"
    )


def fill_cache():
    page = Guard().cached(3600, per=None, tags="item:{n}")(lambda n: "x" * 200)
    page(-1)
    before = psutil.Process().memory_info().rss
    for n in range(1_000_000):
        page(n)
    return growth_since(before)


def million_keys():
    grown = apart(fill_cache)
    return grown < 64 * 1.25, f"the process grew by {grown:.0f} MB, with a bound of 64"


CHECKS = {
    "one-key-async": lambda: one_key("async"),
    "one-key-sync": lambda: one_key("sync"),
    "many-keys-async": lambda: many_keys("async"),
    "many-keys-sync": lambda: many_keys("sync"),
    "invalidation": invalidation,
    "ten-million-keys": ten_million_keys,
    "million-entries": million_keys,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    table = Table("Check", "Result", "Target", box=box.MARKDOWN)
    missed = False
    for name in parser.parse_args().only:
        met, text = CHECKS[name]()
        missed |= not met
        table.add_row(*(row := (name, text, "met" if met else "MISSED")))
        print(*row, file=sys.stderr)
    Console(width=160).print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
