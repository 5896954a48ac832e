"""The generated cases in simulation, over many seeds."""

import contextlib
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from unittest import mock

from benchmarks.generator import FAULTS, LOADS, healthy, outage
from benchmarks.report import marked, publish
from dbguard._admission import demand, forecast, queue, reclaim, room
from tests.admission.simulation import Bare, Guarded

OUTAGE_SEEDS, APP_SEEDS, HARD_SEEDS = 6, 1000, 30
_heads = queue.Queue.heads
WITHOUT = {
    "blaming keys": (forecast.Forecast, "_blame", lambda *_: None),
    "the order in an overload": (
        queue.Queue,
        "heads",
        lambda self, now, overloaded: _heads(self, now, overloaded=False),
    ),
    "the price for the largest askers": (demand.Demand, "_find_greedy", lambda *_: set()),
    "cancels": (reclaim, "victim", lambda *_: None),
    "trunk reservation": (room.Room, "_fits", lambda *_: True),
}
"""Each part of the gate, and how to switch it off."""


def on_all_cores(play, turns):
    with ProcessPoolExecutor() as pool:
        return list(pool.map(play, *zip(*turns, strict=True), chunksize=4))


def in_outage(faults, seed, without):
    with mock.patch.object(*WITHOUT[without]) if without else contextlib.nullcontext():
        return Guarded(outage(seed, faults)).run()


def in_health(name, seed):
    return Bare(case := healthy(seed, name)).run(), Guarded(case).run()


def outage_row(title, faults, first, without=None):
    turns = [(each, seed, without) for seed, each in enumerate(faults * OUTAGE_SEEDS, first)]
    scores = on_all_cores(in_outage, turns)
    ordinary, orders = [x.ordinary for x in scores], [x.orders for x in scores]
    return title, len(scores), *(f"{x:.1f}" for x in (mean(ordinary), min(ordinary), mean(orders)))


def load_row(title, names, seeds):
    pairs = on_all_cores(in_health, [(name, seed) for name in names for seed in seeds])
    pairs = [(bare, guarded) for bare, guarded in pairs if not bare.unanswered]
    refused = sum(guarded.unanswered > 0 for _, guarded in pairs)
    slower = sum(guarded.p99 > 1.2 * bare.p99 + 0.05 for bare, guarded in pairs)
    return title, len(pairs), marked(refused, not refused), marked(slower, not slower)


def main(options):
    first, kinds = options.seed, [[name] for name in options.only or FAULTS]
    rows = [
        outage_row("Each kind of fault in turn", kinds, first),
        *(outage_row(f"The same without {part}", kinds, first, part) for part in WITHOUT),
        outage_row("One or two faults, at random", [None] * len(kinds), first),
    ]
    publish("simulated-outages", ("Outage", "Cases", "In time, %", "Worst", "Orders, %"), rows)
    harder = [name for name in LOADS if name != "uneven"]
    rows = [
        load_row("Any app, at up to 90% of its pool", ["uneven"], range(first, first + APP_SEEDS)),
        load_row("Bursts, stalls and nearly full pools", harder, range(first, first + HARD_SEEDS)),
    ]
    columns = ("Healthy load", "Cases", "With a refusal or cancel", "With a later 99th percentile")
    publish("simulated-healthy", columns, rows)
