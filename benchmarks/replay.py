"""Replays outages against `shop` on PostgreSQL under uvicorn, and checks the targets.

python -m benchmarks.replay [--only NAME ...] [--style async|sync] [--unguarded] [--seed N]
"""

import argparse
import asyncio
import gc
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

import psutil
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import shop
from benchmarks.rig import Rig
from dbguard._demo.traffic import IN_TIME, Stream, Traffic
from tests.troubles import readings

FAULT_AT, FAULT_ENDS, SECONDS = 3.0, 13.0, 17.0
GIVE_UP_AFTER = 6.0
CITIES = 200
TARGET = 0.999
RECOVERY = NAMED_WITHIN = 2.0
WATCH_EVERY = 0.5
POOL = shop.POOL["pool_size"]

ORDERS = Stream("orders", 50, lambda _: "/orders", "POST")
CHEAP = Stream("cheap", 50, lambda _: "/product")
PAGES = Stream("pages", 200, lambda chance: f"/feed/{chance.randrange(CITIES)}")
UNCACHED = Stream("uncached", 50, lambda _: "/protected/0")
MISSING_IDS = Stream(
    "culprit", 400, lambda chance: f"/items/{chance.randrange(10**5, 10**9)}", "GET", FAULT_AT
)
USUAL = (ORDERS, CHEAP, PAGES)


def culprit(rate, path, method="GET"):
    return Stream("culprit", rate, lambda _: path, method, FAULT_AT, FAULT_ENDS)


def during(results, name):
    return [r for r in results if r.name == name and FAULT_AT <= r.due < FAULT_ENDS]


def percent(share):
    return f"{math.floor(share * 10_000) / 100:g}%"


def answered_in_time(results):
    shares = {}
    for stream in USUAL:
        if own := during(results, stream.name):
            shares[stream.name] = sum(result.in_time for result in own) / len(own)
    text = ", ".join(f"{name} {percent(share)}" for name, share in shares.items())
    text += f"; median order {median(r.seconds for r in during(results, 'orders')) * 1000:.1f} ms"
    return min(shares.values()) >= TARGET, text


def all_real(name):
    def judge(results):
        own = [result for result in results if result.name == name]
        real = sum(result.status == 200 and not result.degraded for result in own)
        slowest = max(result.seconds for result in own)
        return real == len(own), f"{real} of {len(own)} real answers, slowest {slowest:.2f} s"

    return judge


def survives_outage(results):
    protected = during(results, "pages") + during(results, "uncached")
    late = sum(not result.in_time for result in protected)
    bad = [r.due for r in results if r.name and (r.degraded or not r.in_time)]
    back = next(result.due for result in results if result.name == "" and result.due > FAULT_AT)
    recovery = max(0, max(bad) - back)
    text = f"{late} of {len(protected)} protected late; normal {recovery:.2f} s after its return"
    # The requests that are inside the database when it stops cannot outnumber the pool.
    return late <= POOL and recovery <= RECOVERY, text


def real_pages_in_time(results):
    met, text = answered_in_time(results)
    empty = sum(result.degraded == "fallback" for result in during(results, "pages"))
    return met and not empty, f"{text}; {empty} fallbacks"


def flood_is_contained(results):
    met, text = real_pages_in_time(results)
    flood = during(results, "culprit")
    reached = sum(result.degraded == "" for result in flood) / len(flood)
    return met, f"{text}; {reached:.1%} of the flood reached the database"


def feed_cost(cost):
    return lambda traffic, _: traffic.send_to_all("POST", f"/feed-cost/{cost}")


def database(action):
    async def act(traffic, rig):
        await asyncio.to_thread(getattr(rig.database, action))
        if action in ("start", "thaw"):
            await feed_cost("cheap")(traffic, rig)  # Marks the moment among the results.

    return act


def redis_fault(fault):
    """Loads turn slow just as Redis fails."""

    async def act(traffic, rig):
        await feed_cost("slow")(traffic, rig)
        await asyncio.to_thread(fault, rig.redis)

    return act


async def restart(traffic, rig):
    """The new workers were started beforehand, but have had no request and no connection."""
    old, traffic.addresses = traffic.addresses, rig.standby
    await asyncio.sleep(IN_TIME / 2)  # Their last answers are on the way.
    rig.kill_workers(old)


def burst(path):
    async def act(traffic, _):
        await asyncio.gather(*(traffic.send("burst", "GET", path, FAULT_AT) for _ in range(500)))

    return act


@dataclass
class Scenario:
    streams: tuple[Stream, ...] = USUAL
    begin: Callable | None = None
    end: Callable | None = None
    judge: Callable = answered_in_time
    seconds: float = FAULT_ENDS
    redis: bool = False
    ttl: float = 2.0
    workers: int = 1
    rig: dict = field(default_factory=dict)
    cause: tuple[str, str | None] = ("calm", None)
    """The diagnosis that is true."""


def with_redis(begin, judge=real_pages_in_time, **options):
    return Scenario(begin=begin, judge=judge, redis=True, workers=2, cause=AVALANCHE, **options)


def caused_by(kind, stream, lane=None, **options):
    lane = lane or f"{stream.method} {stream.path(None)}"
    return Scenario((*USUAL, stream), cause=(kind, lane), **options)


def outage(begin, end):
    streams, cause = (*USUAL, UNCACHED), ("unreachable", "postgres")
    return Scenario(streams, database(begin), database(end), survives_outage, SECONDS, cause=cause)


def behind_pgbouncer(size, workers):
    stream, lane = culprit(40, "/undeclared/1"), "GET /undeclared/{seconds}"
    return caused_by("slow-sql", stream, lane, workers=workers, rig={"pooler": size})


def overrunning_job(redis):
    begin, cause = (
        (lambda traffic, _: traffic.send_to_all("POST", "/grow-job")),
        ("job", "job rebuild"),
    )
    streams = (ORDERS, CHEAP)
    return Scenario(streams, begin, redis=redis, workers=4, rig={"job": True}, cause=cause)


AVALANCHE = ("avalanche", "GET /feed/{city}")
SCENARIOS = {
    "calm": Scenario(),
    "heavy-loads": Scenario(begin=feed_cost("heavy"), cause=AVALANCHE),
    "slow-loads": Scenario(begin=feed_cost("slow"), cause=AVALANCHE),
    "slow-sql": caused_by("slow-sql", culprit(40, "/report")),
    "idle-holding": caused_by("idle", culprit(40, "/chat")),
    "leak": caused_by("leak", culprit(40, "/leak")),
    "background-tasks": caused_by(
        "slow-sql", culprit(40, "/signup", "POST"), "POST /signup (after response)"
    ),
    "spawned-tasks": caused_by("slow-sql", culprit(40, "/orders?spawn=true", "POST"), "background"),
    "overrunning-job": overrunning_job(redis=False),
    "overrunning-job-redis": overrunning_job(redis=True),
    "pgbouncer": behind_pgbouncer(5, workers=1),
    "pgbouncer-shared": behind_pgbouncer(8, workers=2),
    "burst": Scenario(begin=burst("/undeclared/0.005"), judge=all_real("burst"), seconds=6),
    "protected-burst": Scenario(
        begin=burst("/protected/0.005"), judge=all_real("burst"), seconds=6
    ),
    "pgbouncer-burst": Scenario(
        begin=burst("/protected/0.005"), judge=all_real("burst"), seconds=6, rig={"pooler": 20}
    ),
    "one-second-route": Scenario(
        (*USUAL, Stream("slow", 2, lambda _: "/protected/1")), judge=all_real("slow")
    ),
    "killed": outage("kill", "start"),
    "frozen": outage("freeze", "thaw"),
    # Every page was loaded within the same second, and expires during the fault.
    "mass-expiry": with_redis(feed_cost("slow"), ttl=6),
    "flushall": with_redis(redis_fault(lambda redis: redis.execute("FLUSHALL"))),
    "redis-killed": with_redis(redis_fault(lambda redis: redis.kill())),
    "redis-frozen": with_redis(redis_fault(lambda redis: redis.freeze())),
    "redis-full": with_redis(
        redis_fault(lambda redis: redis.execute("CONFIG", "SET", "maxmemory", 1))
    ),
    "cold-restart": with_redis(restart),
    "missing-ids": with_redis(feed_cost("slow"), flood_is_contained, streams=(*USUAL, MISSING_IDS)),
}


async def watch(traffic, scenario, seen):
    """Reads the status app as an operator would."""
    async for at, found in readings(traffic, min(scenario.seconds, FAULT_ENDS), WATCH_EVERY):
        seen.append((at - FAULT_AT, (found["kind"], found["culprit"])))


def diagnosed(scenario, seen):
    since = -math.inf if scenario.cause[0] == "calm" else NAMED_WITHIN
    said = Counter(answer for at, answer in seen if at >= since)
    right = said.pop(scenario.cause, 0)
    return not said, f"{right} readings right" + f", else {dict(said)}" * bool(said)


def overlaps(rig):
    pairs = "FROM runs a, runs b WHERE a.began < b.began AND b.began < coalesce(a.ended, now())"
    ((runs, both),) = rig.database.execute(f"SELECT count(*), (SELECT count(*) {pairs}) FROM runs")
    return runs > 1 and not both, f"; {runs} runs, {both} overlaps"


async def play(scenario, addresses, rig, seed, seen):
    traffic = Traffic(addresses, GIVE_UP_AFTER)
    async with traffic.session, asyncio.TaskGroup() as tasks:
        for city in range(CITIES):
            await traffic.send_to_all("GET", f"/feed/{city}")
        tasks.create_task(traffic.run(scenario.streams, scenario.seconds, seed))
        await asyncio.sleep(0)
        if seen is not None:
            tasks.create_task(watch(traffic, scenario, seen))
        for due, act in ((FAULT_AT, scenario.begin), (FAULT_ENDS, scenario.end)):
            if act is not None:
                await traffic.until(due)
                await act(traffic, rig)
    return traffic.results


def replay(scenario, style, guarded, seed, watched):
    """The results, whether they met their target, and the diagnoses that were read meanwhile."""
    with Rig(style, guarded=guarded, redis=scenario.redis, ttl=scenario.ttl, **scenario.rig) as rig:
        addresses, seen = rig.start_workers(scenario.workers), [] if watched else None
        rig.environment["SHOP_FEED_COST"] = "slow"
        rig.standby = rig.start_workers(2 if scenario.begin is restart else 0)
        gc.disable()  # The clients' pauses would be charged to the server.
        results = uvloop.run(play(scenario, addresses, rig, seed, seen))
        gc.enable()
        met, text = scenario.judge(results)
        alone, more = overlaps(rig) if guarded and "job" in scenario.rig else (True, "")
    return results, met and alone, text + more, seen


def late_by_moment(results):
    late = (r for r in results if r.name not in ("", "culprit") and r.seconds > IN_TIME)
    times = defaultdict(list)
    for r in late:
        times[int(r.due * 10) / 10, r.name, r.status, r.degraded].append(r.seconds)
    return [f"  {len(own)} at {key}, up to {max(own):.2f} s" for key, own in sorted(times.items())]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--unguarded", action="store_true", help="also run without dbguard")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--late", action="store_true", help="show when requests were late")
    parser.add_argument("--unwatched", action="store_true", help="do not read the diagnosis")
    options = parser.parse_args()
    console = Console(width=220, highlight=False)
    table = Table(
        "Scenario",
        "Endpoints",
        "Guard",
        "Result",
        "Target",
        "Diagnosis",
        "CPU stolen",
        box=box.MARKDOWN,
    )
    missed = False
    for name in options.only:
        for style in options.style:
            for guarded in (True, False) if options.unguarded else (True,):
                psutil.cpu_times_percent()
                scenario, watched = SCENARIOS[name], guarded and not options.unwatched
                results, met, text, seen = replay(scenario, style, guarded, options.seed, watched)
                stolen = f"{psutil.cpu_times_percent().steal:.0f}%"
                named, diagnosis = diagnosed(scenario, seen) if watched else (True, "")
                missed |= guarded and not (met and named)
                verdict = ("met" if met else "MISSED") if guarded else ""
                diagnosis = "MISSED: " * (not named) + diagnosis
                row = (
                    name,
                    style,
                    "dbguard" if guarded else "none",
                    text,
                    verdict,
                    diagnosis,
                    stolen,
                )
                table.add_row(*row)
                print(*row, file=sys.stderr)
                if options.late:
                    print(*late_by_moment(results), sep="\n", file=sys.stderr)
    console.print(f"In time means a success within {IN_TIME * 1000:.0f} ms of when it was due.")
    console.print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
