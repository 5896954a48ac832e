"""Each stack of `integrations` beside a slow culprit, and what a lane costs.

python -m benchmarks.lanes [--only NAME ...] [--mode enforce off] [--repeats N]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from statistics import median

import sqlalchemy as sa
import uvloop
from celery import Celery
from prometheus_client import CollectorRegistry

from benchmarks.arena import Arena
from benchmarks.report import publish, spread
from dbguard import Guard
from dbguard._demo.server import listening
from dbguard._demo.traffic import Stream, Traffic
from tests.ports import free_port
from tests.servers import PgBouncer

FAULT_AT, SECONDS = 3.0, 13.0
USERS, TASKS, WORKERS, PLACES = 8, 90, 16, 12
IN_TIME, LANE_COST = 99.9, 5.0
"""The targets, in percent and in microseconds."""

UVICORN = "uvicorn benchmarks.stacks.{}:app --host 127.0.0.1 --port {} --no-access-log"
GUNICORN = "gunicorn benchmarks.stacks.{}:app --bind 127.0.0.1:{} --threads 64 --keep-alive 60"
ROUTES = (
    Stream("critical", 50, lambda chance: f"/orders/{chance.randrange(1000)}", "POST"),
    Stream("innocent", 50, lambda chance: f"/sales/{chance.randrange(1000)}"),
)
REPORTS = Stream("culprit", 60, lambda _: "/report", start=FAULT_AT)


def operation(name, rate, query, start=0.0):
    return Stream(
        name, rate, lambda _: "/shop", "POST", start, options=lambda _: {"json": {"query": query}}
    )


async def operations(traffic):
    return (
        operation("critical", 30, 'mutation { order(city: "oslo") }'),
        operation("innocent", 30, '{ sales(city: "oslo") }'),
        operation("culprit", 60, "{ report }", FAULT_AT),
    )


async def routes(traffic):
    return (*ROUTES, REPORTS)


async def web_only(traffic):
    return ROUTES


async def users(traffic):
    """Each sign-in of the flood comes with a session cookie of its own, as from many browsers."""
    (address,), headers = traffic.addresses, []
    accounts = [{"name": f"u{n}@t{n % 4}", "password": "secret"} for n in range(USERS)]
    for account in accounts:
        await traffic.send("", "POST", "/users", 0, json=account)
        async with traffic.session.post(f"{address}/sign-in", json=account) as response:
            headers.append({"authorization": f"Bearer {(await response.json())['token']}"})

    def as_user(chance):
        return {"headers": chance.choice(headers)}

    def sign_in(chance):
        return {"json": chance.choice(accounts), "headers": {"cookie": f"sid={chance.random()}"}}

    return (
        Stream("critical", 20, lambda _: "/purchases/tea", "POST", options=as_user),
        Stream("innocent", 40, lambda _: "/purchases", options=as_user),
        Stream("culprit", 40, lambda _: "/sign-in", "POST", FAULT_AT, options=sign_in),
    )


# The server, the app, its driver, its traffic, and the lane that is to be named.
STACKS = {
    "celery": (UVICORN, "celery_app", "psycopg", web_only, "task report"),
    "celery-pooler": (UVICORN, "celery_app", "psycopg", web_only, "task report"),
    "strawberry": (UVICORN, "strawberry_app", "asyncpg", operations, "Query.report"),
    "litestar": (UVICORN, "litestar_app", "asyncpg", routes, "GET /report"),
    "flask": (GUNICORN, "flask_app", "psycopg", routes, "GET /report"),
    "sign-ins": (UVICORN, "users_app", "psycopg", users, "POST /sign-in"),
}


@contextlib.contextmanager
def running(command, environment):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": environment}
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()], start_new_session=True, **options
    ) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # With its workers and their backlog.


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


async def play(address, streams_of, seed, at_fault, looks):
    """The results while the culprit is at work, and whom the diagnosis has named meanwhile."""
    traffic, named = Traffic([address], 5.0), []
    async with traffic.session:
        await traffic.send_to_all("GET", "/culprit")  # The first snapshot is a costly one.
        playing = asyncio.create_task(traffic.run(await streams_of(traffic), SECONDS, seed))
        await asyncio.sleep(0)
        await traffic.until(FAULT_AT)
        await asyncio.to_thread(at_fault)
        for second in looks:
            await traffic.until(second)
            named.append(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2), traffic.session.get(f"{address}/culprit") as reply:
                    named[-1] = (await reply.json())["culprit"]
        await playing
    return [result for result in traffic.results if result.name and result.due >= FAULT_AT], named


def run(arena, stack, mode, seed):
    server, module, driver, streams_of, culprit = STACKS[stack]
    execute, port = arena.database.execute, free_port()
    execute("DROP TABLE IF EXISTS orders, reports, purchases, users")
    execute("CREATE TABLE orders (city text); CREATE TABLE reports (number int)")
    with contextlib.ExitStack() as started:
        database = arena.database
        if stack == "celery-pooler":
            database = started.enter_context(PgBouncer(database, PLACES))
        environment = os.environ | {
            "DATABASE_URL": database.url(driver),
            "REDIS_URL": arena.redis.url(),
            "SECRET_KEY": "benchmark",
            "DBGUARD_MODE": mode,
        }
        started.enter_context(running(server.format(module, port), environment))
        tasks = TASKS * (module == "celery_app")
        broker = started.enter_context(Celery(broker=arena.redis.url(), backend=arena.redis.url()))
        if tasks:
            worker = f"celery -A benchmarks.stacks.{module}:celery worker -c {WORKERS}"
            started.enter_context(running(f"{worker} --without-mingle", environment))
            export = "integrations.celery_worker.tasks.export"  # So that each has run a task.
            for task in [broker.send_task(export, ["oslo"]) for _ in range(4 * WORKERS)]:
                task.get(60)
        wait_for(lambda: listening(port))

        def send_tasks():
            for number in range(tasks):
                broker.send_task("report", [number], ignore_result=True)

        # A snapshot of so many processes on one core would itself delay the requests.
        looks = [SECONDS + 0.25] if tasks else range(int(FAULT_AT) + 2, int(SECONDS), 2)
        gc.disable()  # The clients' pauses would be charged to the server.
        address = f"http://127.0.0.1:{port}"
        results, named = uvloop.run(play(address, streams_of, seed, send_tasks, looks))
        gc.enable()
        reports = "SELECT count(DISTINCT number) FROM reports"
        done = execute(reports)[0][0] + sum(
            r.name == "culprit" and r.status == 200 for r in results
        )
        wait_for(lambda: execute(reports)[0][0] == tasks)
        lost = tasks - execute(reports)[0][0]
    arena.clear()
    sent, in_time = Counter(r.name for r in results), Counter(r.name for r in results if r.in_time)
    return (
        *(100 * in_time[name] / sent[name] for name in ("critical", "innocent")),
        1000 * median(result.seconds for result in results if result.name == "critical"),
        done,
        lost,
        100 * named.count(culprit) / len(named),
    )


def costs():
    """Microseconds to name, enter and leave a lane that has used its gate before."""
    engine = sa.create_engine(
        "sqlite://", poolclass=sa.QueuePool, connect_args={"check_same_thread": False}
    )
    guard, rounds = Guard(engine, registry=CollectorRegistry()), range(20_000)

    async def by_with(name, tier):
        for _ in rounds:
            with guard.lane(name, tier, "tenant"):
                pass

    async def by_async_with(name, tier):
        for _ in rounds:
            async with guard.lane(name, tier, "tenant"):
                pass

    async def timed(loop, tier, nested):
        def use_gate():
            with guard.lane("timed", tier):
                engine.connect().close()

        await asyncio.to_thread(use_gate)
        with guard.lane("outer") if nested else contextlib.nullcontext():
            began = time.perf_counter()
            await loop("timed", tier)
            return (time.perf_counter() - began) * 1e6 / len(rounds)

    for loop, tier, nested in itertools.product(
        (by_with, by_async_with), (None, "protected"), (False, True)
    ):
        runs = [uvloop.run(timed(loop, tier, nested)) for _ in range(5)]
        yield loop.__name__[3:].replace("_", " "), tier or "default", nested, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[*STACKS, "cost"], default=[*STACKS, "cost"])
    parser.add_argument("--mode", nargs="+", choices=["enforce", "off"], default=["enforce", "off"])
    parser.add_argument("--repeats", type=int, default=3, help="while enforcing")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers end too.
    options, rows, missed = parser.parse_args(), [], []
    if "cost" in options.only:
        found = list(costs())
        missed += ["cost"] * any(median(row[-1]) > LANE_COST for row in found)
        table = [(*row[:-1], spread(row[-1], ".1f")) for row in found]
        publish("lane-cost", ("Entered by", "Tier", "Nested", "µs"), table)
    stacks = [stack for stack in options.only if stack in STACKS]
    with Arena() if stacks else contextlib.nullcontext() as arena:
        for stack, mode in itertools.product(stacks, options.mode):
            seeds = range(options.repeats if mode == "enforce" else 1)
            figures = list(zip(*(run(arena, stack, mode, seed) for seed in seeds), strict=True))
            critical, innocent, _, _, lost, named = figures
            met = min(*critical, *innocent) >= IN_TIME and min(named) > 50
            missed += [stack] * (mode == "enforce" and (any(lost) or not met))
            forms = (".1f", ".1f", ".1f", ".0f", ".0f", ".0f")
            rows.append((stack, mode, *map(spread, figures, forms)))
    columns = ("Critical %", "Innocent %", "Median critical, ms", "Slow work done", "Tasks lost")
    if rows:
        publish("lanes", ("Stack", "Mode", *columns, "Culprit named %"), rows)
    sys.exit(f"Targets missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
