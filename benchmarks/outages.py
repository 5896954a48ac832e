"""dbguard and its rivals through the same outages.

python -m benchmarks.outages [--rival NAME ...] [--only NAME ...] [--repeats N] [--database NAME]
"""

import argparse
import asyncio
import gc
import itertools
import sys
from collections import defaultdict
from statistics import median

import psutil
import uvloop
from matplotlib.figure import Figure

from benchmarks.arena import Arena
from benchmarks.report import RESULTS, publish, spread
from benchmarks.rivals import NAMES
from dbguard._demo.traffic import Stream, Traffic

FAULT_AT, FAULT_ENDS, SECONDS = 1.5, 6.5, 10.0
GIVE_UP_AFTER = 3.0
CITIES = 200
ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, CITIES + 1)))
CLOSEST = ("expert", "dbguard")

ORDERS = Stream("orders", 50, lambda _: "/orders", "POST")
USUAL = (
    ORDERS,
    Stream("cheap", 50, lambda _: "/product"),
    Stream("pages", 150, lambda c: f"/feed/{c.choices(range(CITIES), cum_weights=ZIPF)[0]}"),
)
# The database finishes about five heavy statements a second.
SCENARIOS = {
    "slow-sql": Stream("culprit", 60, lambda _: "/report", "GET", FAULT_AT, FAULT_ENDS),
    "idle-holding": Stream("culprit", 60, lambda _: "/chat", "GET", FAULT_AT, FAULT_ENDS),
    "heavy-loads": None,
}


async def play(address, culprit, seed):
    traffic = Traffic([address], GIVE_UP_AFTER)
    async with traffic.session:
        for city in range(CITIES):
            await traffic.send_to_all("GET", f"/feed/{city}")
        playing = asyncio.create_task(
            traffic.run((*USUAL, culprit) if culprit else USUAL, SECONDS, seed)
        )
        await asyncio.sleep(0)
        for due, cost in () if culprit else ((FAULT_AT, "heavy"), (FAULT_ENDS, "cheap")):
            await traffic.until(due)
            await traffic.send_to_all("POST", f"/feed-cost/{cost}")
        await playing
    return [result for result in traffic.results if result.name]


def figures(results):
    during = defaultdict(list)
    for result in results:
        if FAULT_AT <= result.due < FAULT_ENDS:
            during[result.name].append(result)
    shares = [100 * sum(r.in_time for r in during[s.name]) / len(during[s.name]) for s in USUAL]
    order = 1000 * median(result.seconds for result in during["orders"])
    done = sum(r.status == 200 and r.due + r.seconds < FAULT_ENDS for r in during["culprit"])
    bad = [r.due for r in results if r.name != "culprit" and (r.degraded or not r.in_time)]
    return *shares, order, done, max(0, max(bad, default=0) - FAULT_ENDS)


def plot(runs, file):
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()
    axes.axvspan(FAULT_AT, FAULT_ENDS, color="0.93", label="an undeclared route runs slow SQL")
    looks = {
        "none": ("#c62f2f", "-"),
        "pool_timeout": ("#e0762d", "-"),
        "dbguard": ("#2f6fd0", "-"),
    }
    for name, (colour, line) in {**looks, "expert": ("#1b2027", ":")}.items():
        halves = defaultdict(list)
        for result in runs.get(name, ()):
            if result.name == "orders":
                halves[int(2 * result.due) / 2 + 0.25].append(result.in_time)
        times = sorted(halves)
        shares = [100 * sum(halves[at]) / len(halves[at]) for at in times]
        axes.plot(
            times, shares, line, color=colour, label={"none": "no guard"}.get(name, name), lw=2
        )
    axes.set(xlabel="seconds", ylabel="orders within 250 ms, %", ylim=(-3, 104))
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    axes.figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rival", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--repeats", type=int, default=3, help="of dbguard and the expert")
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--pool", type=int, default=10)
    parser.add_argument("--scale", type=float, default=1, help="of the heavy statement's cost")
    parser.add_argument("--certificates", action="store_true", help="as PyMySQL's default has it")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    settings = {name: getattr(options, name) for name in ("pool", "scale", "certificates")}
    found, plotted = defaultdict(list), {}
    turns = itertools.product(range(options.repeats), options.only, options.style, options.rival)
    with Arena(options.database) as arena:
        for repeat, scenario, style, name in turns:
            if repeat and name not in CLOSEST:
                continue
            with arena.rival(name, style=style, **settings) as address:
                gc.disable()  # The clients' pauses would be charged to the server.
                psutil.cpu_times_percent()
                results = uvloop.run(play(address, SCENARIOS[scenario], options.seed + repeat))
                row = (*figures(results), psutil.cpu_times_percent().steal)
                gc.enable()
            found[scenario, style, name].append(row)
            print(scenario, style, name, *(f"{each:.1f}" for each in row), file=sys.stderr)
            if (repeat, scenario, style) == (0, "slow-sql", "async"):
                plotted[name] = results
    columns = (
        "Orders %",
        "Cheap %",
        "Pages %",
        "Median order, ms",
        "Slow work done",
        "Normal after, s",
        "CPU stolen %",
    )
    forms = (".1f", ".1f", ".1f", ".1f", ".0f", ".1f", ".0f")
    rows = [(*key, *map(spread, zip(*runs, strict=True), forms)) for key, runs in found.items()]
    publish(f"outages-{options.database}", ("Fault", "Driver", "Defence", *columns), rows)
    if plotted:
        plot(plotted, RESULTS / f"orders-{options.database}.png")


if __name__ == "__main__":
    main()
