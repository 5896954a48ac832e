"""Many workers behind one PgBouncer, and three routes or a task worker that turn slow.

python -m benchmarks.pooler [--fleet WORKERS:PLACES ...] [--culprit NAME ...] [--no-redis]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import uvloop
from fastapi import FastAPI

from benchmarks.arena import Arena
from benchmarks.culprits import FAULT_AT, GRACE, INNOCENT, culprit, sent_by
from benchmarks.report import publish
from benchmarks.rivals import new_engine
from benchmarks.store import create_tables, read
from dbguard import Guard
from dbguard._demo.server import serve
from dbguard._demo.traffic import Stream, Traffic
from tests.servers import PgBouncer

SECONDS, RATE, COST = 12.0, 30, 2


def three_lists(chance):
    return f"/lists/{chance.randrange(3)}"


def create_task_worker():
    """Its tasks run in threads that belong to no request. HTTP only stands in for a broker."""
    settings = json.loads(os.environ["RIVAL"])
    engine = new_engine({**settings, "style": "sync"}, 20)
    if settings["name"] == "dbguard":
        engine.guard = Guard(engine, redis=settings["redis"])
    app, threads = FastAPI(), ThreadPoolExecutor(30)

    def task():
        with engine.begin() as connection:
            read(connection, COST, "catalogue")

    @app.get("/task")
    async def run_task():
        await asyncio.wrap_future(threads.submit(task))

    return app


async def play(addresses, tasks, seed):
    web, broker = Traffic(addresses, SECONDS), Traffic([tasks], SECONDS)
    calm = Stream("lists", RATE, three_lists, end=FAULT_AT, options=sent_by())
    async with web.session, broker.session:
        for path in ("/products/1", "/search") * 2:
            await web.send_to_all("GET", path)
        slow = [] if tasks else [calm, culprit(RATE, three_lists, cost=COST)]
        await asyncio.gather(
            web.run_and_leave([*INNOCENT, *slow], SECONDS, seed),
            broker.run_and_leave([culprit(RATE, "/task")] * bool(tasks), SECONDS, seed),
        )
    return [result for result in web.results + broker.results if result.due >= FAULT_AT]


def share(results, since):
    counted = [r for r in results if r.name in ("orders", "cheap", "searches") and r.due >= since]
    return f"{100 * sum(r.in_time for r in counted) / len(counted):.1f}"


def run(arena, options, fleet, cause, style, name):
    workers, places = map(int, fleet.split(":"))
    with contextlib.ExitStack() as started, ThreadPoolExecutor(workers) as starting:
        url = started.enter_context(PgBouncer(arena.database, places)).url()
        redis = None if options.no_redis else arena.redis.url()
        settings = {"name": name, "style": style, "pool": 10, "url": url, "redis": redis}
        environment = {"RIVAL": json.dumps({**settings, "pooler": True})}
        environment["DBGUARD_JOB_DIR"] = str(arena.database.folder / f"jobs-{time.time()}")

        def start(factory):
            return started.enter_context(serve(f"benchmarks.{factory}", environment))[0]

        addresses = list(starting.map(start, ["store:create_app"] * workers))
        tasks = start("pooler:create_task_worker") if cause == "tasks" else ""
        before = arena.redis.execute("INFO", "commandstats")
        gc.disable()  # The clients' pauses would be charged to the server.
        psutil.cpu_times_percent()
        results = uvloop.run(play(addresses, tasks, options.seed))
        stolen = f"{psutil.cpu_times_percent().steal:.0f}"
        gc.enable()
        after = arena.redis.execute("INFO", "commandstats")
    arena.clear()
    scripts = [each.get("cmdstat_evalsha", {}).get("calls", 0) for each in (before, after)]
    for result in results if options.late else ():
        if result.name != "culprit" and not result.in_time:
            print(result, file=sys.stderr)
    refused = sum(r.name != "culprit" and r.status in (429, 503) for r in results)
    done = sum(r.name == "culprit" and r.status == 200 for r in results)
    shares = share(results, FAULT_AT + GRACE), share(results, FAULT_AT)
    return (
        workers,
        places,
        cause,
        style,
        name,
        *shares,
        refused,
        done,
        scripts[1] - scripts[0],
        stolen,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fleet", nargs="+", default=["2:8", "6:12", "12:20", "12:8"])
    parser.add_argument(
        "--culprit", nargs="+", choices=["routes", "tasks"], default=["routes", "tasks"]
    )
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--rival", nargs="+", choices=["none", "dbguard"], default=["dbguard"])
    parser.add_argument("--no-redis", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--late", action="store_true", help="list the late innocent requests")
    options, rows = parser.parse_args(), []
    with Arena() as arena:
        create_tables(arena.database)
        for turn in itertools.product(options.fleet, options.culprit, options.style, options.rival):
            rows.append(run(arena, options, *turn))
            print(*rows[-1], file=sys.stderr)
    setting = ("Workers", "Places", "Culprit", "Driver", "Defence")
    found = ("In time from 2 s, %", "From 0 s, %", "Innocent refused", "Culprit's work", "Scripts")
    publish("pooler", (*setting, *found, "CPU stolen %"), rows)


if __name__ == "__main__":
    main()
