"""The generated cases in simulation, over many seeds."""

from statistics import mean

from benchmarks.generator import FAULTS, LOADS, healthy, outage
from benchmarks.report import publish
from tests.admission.simulation import Bare, Guarded


def outages(seeds):
    for name, faults in {**{name: [name] for name in FAULTS}, "one or two": None}.items():
        scores = [Guarded(outage(seed, faults)).run() for seed in seeds]
        ordinary = [score.ordinary for score in scores]
        orders = mean(score.orders for score in scores)
        yield name, f"{mean(ordinary):.1f}", f"{min(ordinary):.1f}", f"{orders:.1f}"


def loads(first, count):
    for name in LOADS:
        cases = (
            healthy(first + n, name) for n in range(count if name == "uneven" else count // 20)
        )
        pairs = [(Bare(case).run(), Guarded(case).run()) for case in cases]
        pairs = [(bare, guarded) for bare, guarded in pairs if not bare.unanswered]
        refused = sum(guarded.unanswered > 0 for _, guarded in pairs)
        slower = sum(guarded.p99 > 1.2 * bare.p99 + 0.05 for bare, guarded in pairs)
        yield name, len(pairs), refused, slower


def main(first):
    columns = ("Outage", "In time, %", "Worst seed", "Orders, %")
    publish("simulated-outages", columns, outages(range(first, first + 20)))
    columns = ("Load", "Seeds", "With a refusal or cancel", "With a later 99th percentile")
    publish("simulated-healthy", columns, loads(first, 1000))
