"""One random fault after another, for ten minutes. Memory must stay flat, and nothing be lost.

python -m benchmarks.soak [--minutes N] [--driver NAME] [--seed N]
"""

import argparse
import asyncio
import gc
import logging
import random
import sys
import time
from collections import Counter
from statistics import mean

import psutil

from benchmarks.report import publish
from tests import faults
from tests.drivers import MARIADB, POSTGRESQL
from tests.servers import MariaDB, PostgreSQL, Redis
from tests.site import Site

FLAT = 0.03


async def soak(site, seconds, chance):
    happened, memory, ends = Counter(), [], time.monotonic() + seconds
    async with site.open():
        while time.monotonic() < ends:
            fault = chance.choice(faults.ALL)
            print(fault.__name__, file=sys.stderr)
            await fault(site)
            await site.normal()
            happened[fault.__name__] += 1
            gc.collect()
            memory.append((psutil.Process().memory_info().rss / 1e6, len(gc.get_objects())))
            await asyncio.sleep(chance.uniform(0, 2))
    return happened, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--driver", choices=POSTGRESQL + MARIADB, default="asyncpg")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.disable()
    with (PostgreSQL if options.driver in POSTGRESQL else MariaDB)() as database, Redis() as redis:
        site = Site(database, options.driver, redis)
        chance = random.Random(options.seed)
        happened, memory = asyncio.run(soak(site, 60 * options.minutes, chance))
    quarter = len(memory) // 4
    quarters = [memory[n * quarter : (n + 1) * quarter] for n in range(4)]
    sizes = [mean(size for size, _ in part) for part in quarters]
    objects = [mean(count for _, count in part) for part in quarters]
    row = {
        "Faults": happened.total(),
        "Orders": f"{site.statuses.count(2):,}",
        "Runs of the job": f"{site.runs:,}",
        "MB, by quarter": ", ".join(f"{size:.0f}" for size in sizes),
        "Objects, in thousands": ", ".join(f"{count / 1000:.0f}" for count in objects),
    }
    publish("soak", row, [row.values()])
    return int(sizes[3] > sizes[1] * (1 + FLAT))


if __name__ == "__main__":
    sys.exit(main())
