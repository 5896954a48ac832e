"""What the diagnosis says in each kind of outage, as a confusion table.

python -m benchmarks.diagnosis [--only NAME ...] [--setting NAME ...] [--show]
"""

import argparse
import sys
from collections import Counter, defaultdict

import uvloop

from benchmarks.arena import Arena
from benchmarks.report import publish
from tests.troubled_app import create_tables
from tests.troubles import FAULT_AT, TROUBLES, Fleet, readings

NAMED_WITHIN, LASTS = 2.0, 6.0
SETTINGS = {
    "postgresql-1": ("postgresql", "asyncpg", 1, False),
    "postgresql-3": ("postgresql", "psycopg", 3, True),
    "mariadb-1": ("mariadb", "pymysql", 1, True),
    "mariadb-3": ("mariadb", "aiomysql", 3, False),
}
"""The database, the driver, the workers, and whether they have Redis."""


async def play(fleet, seed):
    async with fleet.in_trouble(FAULT_AT + LASTS + 2, seed=seed) as traffic:
        return [(at - FAULT_AT, found) async for at, found in readings(traffic, FAULT_AT + LASTS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TROUBLES, default=list(TROUBLES))
    parser.add_argument("--setting", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print every change of the diagnosis")
    options, said = parser.parse_args(), defaultdict(Counter)
    for setting in options.setting:
        database, driver, workers, redis = SETTINGS[setting]
        with Arena(database) as arena:
            create_tables(arena.database)
            for name in options.only:
                if (trouble := TROUBLES[name]).pooler and database != "postgresql":
                    continue
                redis_url = arena.redis.url() if redis else None
                with Fleet(arena.database, driver, workers, redis_url, trouble) as fleet:
                    seen = uvloop.run(play(fleet, options.seed))
                arena.clear()
                counts = Counter(
                    "right" if trouble.is_named_by(found) else f"{found['kind']} {found['culprit']}"
                    for at, found in seen
                    if at >= NAMED_WITHIN
                )
                said[name] += counts
                print(setting, name, dict(counts), file=sys.stderr)
                for (_, before), (at, found) in zip([(0, {}), *seen], seen, strict=False):
                    if options.show and before.get("culprit") != found["culprit"]:
                        print(f"  {at:.1f} {found['kind']}: {found['sentence']}", file=sys.stderr)
    rows = [
        (name, TROUBLES[name].kind, counts.pop("right", 0), dict(counts) or "")
        for name, counts in said.items()
    ]
    publish("diagnosis", ("Outage", "True kind", "Right", "Said instead"), rows)
    sys.exit(any(said.values()))


if __name__ == "__main__":
    main()
