"""The generated cases in simulation, over many seeds.

python -m benchmarks.simulated [--seed FIRST] [--outages N] [--healthy N]
"""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--outages", type=int, default=20, help="seeds for each outage")
    parser.add_argument("--healthy", type=int, default=1000, help="seeds of uneven healthy loads")
    options = parser.parse_args()
    if seeds := range(options.seed, options.seed + options.outages):
        columns = ("Outage", "Ordinary %", "Worst seed", "Orders %")
        publish("simulated-outages", columns, outages(seeds))
    if options.healthy:
        columns = ("Load", "Seeds", "With a refusal or cancel", "With a later 99th percentile")
        publish("simulated-healthy", columns, loads(options.seed, options.healthy))


if __name__ == "__main__":
    main()
