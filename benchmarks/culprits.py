"""Outages whose culprit is a caller, a URL, a row, a statement or a table, and not one route.

python -m benchmarks.culprits [--rival NAME ...] [--only NAME ...] [--database NAME] [--pool N]
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import itertools
import sys
from statistics import median

import aiohttp
import psutil
import sqlalchemy as sa
import uvloop

from benchmarks.arena import Arena
from benchmarks.report import publish
from benchmarks.store import ITEMS, LISTS, create_tables
from dbguard._demo.traffic import Stream, Traffic

FAULT_AT, SECONDS = 2.0, 10.0
GRACE = 2.0
"""Seconds of a starred outage in which innocent requests may be late, but not refused."""
PATIENCE = 0.5
NEWS = 0.05
"""Seconds that may pass on a busy machine without anybody's waiting for a connection."""
RIVALS = ("none", "expert", "dbguard")


def sent_by(caller=None, cost=None, item=None, patience=None):
    def options(chance):
        headers = {"authorization": f"Bearer {caller or chance.randrange(100_000)}"}
        headers |= {} if cost is None else {"x-cost": str(cost)}
        found = {"headers": headers}
        if item is not None:
            found["json"] = {"item": item or chance.randrange(2, ITEMS)}
        if patience:
            found["timeout"] = aiohttp.ClientTimeout(total=patience)
        return found

    return options


def search(chance):
    return f"/search?q={chance.randrange(1_000_000)}"


def any_list(chance):
    return f"/lists/{chance.randrange(LISTS)}"


def buy(chance):
    return f"/items/{chance.randrange(2, ITEMS)}/buy"


def culprit(rate, path, method="GET", **options):
    path = path if callable(path) else lambda _, fixed=path: fixed
    return Stream("culprit", rate, path, method, FAULT_AT, options=sent_by(**options))


INNOCENT = (
    Stream("orders", 25, lambda _: "/orders", "POST", options=sent_by(item=0)),
    Stream("orders", 25, buy, "POST", options=sent_by()),
    Stream("cheap", 30, lambda chance: f"/products/{chance.randrange(ITEMS)}", options=sent_by()),
    Stream("searches", 30, search, options=sent_by()),
)
CALM_LISTS = Stream("lists", 60, any_list, end=FAULT_AT, options=sent_by())
SCENARIOS = {
    "heavy-tenant": [culprit(60, search, caller="tenant", cost=0.5)],
    "order-bot": [culprit(60, "/orders", "POST", caller="bot", cost=0.5, item=0)],
    "hot-url": [culprit(200, "/items/1/buy", "POST")],
    "hot-row*": [culprit(200, "/orders", "POST", item=1)],
    "poison-query*": [culprit(10, search, cost=3)],
    "lock-queue*": [CALM_LISTS, culprit(60, any_list)],
    "changed-plan*": [CALM_LISTS, culprit(60, any_list, cost=2)],
    "hang-ups": [culprit(10, "/export", cost=20, patience=PATIENCE)],
}


@contextlib.asynccontextmanager
async def lock_queue(traffic, database):
    """From the fault on, an `ALTER TABLE` waits behind an idle transaction."""
    await traffic.until(FAULT_AT)
    with sa.create_engine(database.url(), poolclass=sa.NullPool).connect() as idle:
        idle.exec_driver_sql("SELECT n FROM catalogue WHERE id = 1")
        alter = "ALTER TABLE catalogue ADD COLUMN extra int"
        altering = asyncio.create_task(asyncio.to_thread(database.execute, alter))
        yield
    await altering
    database.execute("ALTER TABLE catalogue DROP COLUMN extra")


async def play(address, database, scenario, rate, seed):
    streams = [
        dataclasses.replace(s, rate=s.rate * rate) for s in (*INNOCENT, *SCENARIOS[scenario])
    ]
    traffic = Traffic([address], SECONDS)
    async with traffic.session, contextlib.AsyncExitStack() as faults:
        await traffic.send_to_all("GET", "/products/1")
        playing = asyncio.create_task(traffic.run_and_leave(streams, SECONDS, seed))
        await asyncio.sleep(0)
        if scenario == "lock-queue*":
            await faults.enter_async_context(lock_queue(traffic, database))
        await traffic.until(SECONDS)
        async with traffic.session.get(f"{address}/exports") as response:
            exports = await response.json()
        await playing
    return [result for result in traffic.results if result.due >= FAULT_AT], exports


def for_nobody(exports):
    """How many began after their client left, and the longest that one then kept another out."""
    waits = [(each["came"], each.get("began", each["came"] + PATIENCE)) for each in exports]
    waits = [(came, until) for came, until in waits if until - came > NEWS]
    late = longest = 0
    for each in filter(lambda each: "began" in each, exports):
        left = each["came"] + PATIENCE
        late += each["began"] > left + NEWS
        needs = [max(came, left) for came, until in waits if until > left]
        longest = max(longest, each["ended"] - min(needs, default=each["ended"]))
    return late, f"{longest:.2f}"


def figures(scenario, results, exports):
    since = FAULT_AT + GRACE * scenario.endswith("*")
    counted = [
        [r for r in results if r.name == name and r.due >= since]
        for name in ("orders", "cheap", "searches")
    ]
    shares = [f"{100 * sum(r.in_time for r in each) / len(each):.1f}" for each in counted]
    refused = sum(r.name != "culprit" and r.status in (429, 503) for r in results)
    done = sum(r.name == "culprit" and r.status == 200 for r in results)
    order_ms = f"{1000 * median(r.seconds for r in counted[0]):.0f}"
    return *shares, refused, order_ms, done, *(for_nobody(exports) if exports else ("", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=RIVALS[1:])
    parser.add_argument("--only", nargs="+", default=[name.strip("*") for name in SCENARIOS])
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--pool", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1, help="a multiple of every stream's")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--late", action="store_true", help="list the late innocent requests")
    options = parser.parse_args()
    by_name, rows = {name.strip("*"): name for name in SCENARIOS}, []
    turns = itertools.product([by_name[n] for n in options.only], options.style, options.rival)
    with Arena(options.database) as arena:
        create_tables(arena.database)
        for scenario, style, name in turns:
            with arena.rival(name, "store", style=style, pool=options.pool) as address:
                gc.disable()  # The clients' pauses would be charged to the server.
                psutil.cpu_times_percent()
                found = uvloop.run(
                    play(address, arena.database, scenario, options.rate, options.seed)
                )
                stolen = f"{psutil.cpu_times_percent().steal:.0f}"
                gc.enable()
            rows.append((scenario, style, name, *figures(scenario, *found), stolen))
            print(*rows[-1], file=sys.stderr)
            for result in found[0] if options.late else ():
                if result.name != "culprit" and not result.in_time:
                    print(result, file=sys.stderr)
    shares = ("Orders %", "Cheap %", "Searches %", "Innocent refused", "Median order, ms")
    others = ("Culprit's work", "Began for nobody", "In the way, s", "CPU stolen %")
    publish(f"culprits-{options.database}", ("Outage", "Driver", "Defence", *shares, *others), rows)


if __name__ == "__main__":
    main()
