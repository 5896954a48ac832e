"""Generated outages and healthy loads: what is served, and what the diagnosis says of them.

python -m benchmarks.outages [PART ...] [--only NAME[+NAME] ...] [--seed FIRST] [--rival NAME ...]

Each case takes the next seed, so no two rows share an app.
"""

import argparse
import contextlib
import gc
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import uvloop

from benchmarks import diagnosis, generator, replicas, server_cases, simulated, titles
from benchmarks.arena import Arena
from benchmarks.clients import play, turns_per_second
from benchmarks.generator import ORDERS, PAGES
from benchmarks.ordinary_app import create_tables
from benchmarks.report import marked, publish
from tests.relay import Relay
from tests.servers import PgBouncer

RIVALS = {"none": "No guard", "expert": "Expert", "dbguard": "dbguard"}
POOLS = {"async": (5, 10), "sync": (10, 0)}
FAULTS = ["none", *generator.FAULTS, *server_cases.FAULTS]
LOADS = [*generator.LOADS, *server_cases.LOADS]


def draw(name, seed, pool):
    if name in LOADS:
        return (generator if name in generator.LOADS else server_cases).healthy(seed, name)
    if name in server_cases.FAULTS:
        return server_cases.outage(seed, name, pool)
    return generator.outage(seed, {"none": [], "any": None}.get(name, name.split("+")), pool)


def events(arena, relay):
    """What a case's events do to the servers."""
    database, redis = arena.database, arena.redis
    return {
        "hang": relay.hang,
        "far": lambda: setattr(relay, "round_trip", 0.015),
        "near": lambda: setattr(relay, "round_trip", 0),
        "kill-database": database.kill,
        "start-database": database.start,
        "slow-pages": lambda: database.execute(f"UPDATE table_{PAGES} SET n = 1"),
        "flush-redis": lambda: redis.execute("FLUSHALL"),
        "kill-redis": redis.kill,
        "freeze-redis": redis.freeze,
    }


def run(arena, speed, case, style, rival):
    with contextlib.ExitStack() as started, ThreadPoolExecutor(case.workers) as starting:
        started.callback(arena.clear)
        server, relay = arena.database, started.enter_context(Relay(arena.database))
        server.execute(f"UPDATE table_{PAGES} SET n = 0")
        if case.pooler:
            server = started.enter_context(PgBouncer(server, case.pooler))
        elif {"hang", "far"} & {name for _, name in case.events}:
            server = relay
        routes = {each.route for each in case.requests}
        settings = {"style": style, "pool": case.pool, "timeout": case.pool_timeout}
        settings |= {"url": server.url(), "pooler": bool(case.pooler)}
        settings |= {"critical": ORDERS in routes, "pages": PAGES in routes}
        settings |= {} if case.workers > 1 else {"redis": None}

        def start(_):
            return started.enter_context(arena.worker(rival, "ordinary_app", **settings))

        addresses = list(starting.map(start, range(case.workers)))
        gc.disable()  # The clients' pauses would be charged to the server.
        started.callback(gc.enable)
        return uvloop.run(play(addresses, case, arena.database, speed, events(arena, relay)))


def outage_row(name, scores, options):
    title, targets = titles.OUTAGES.get(name, (name, (0, 0)))
    targets, cells = dict(zip(POOLS, targets, strict=True)), []
    for rival, by_style in scores.items():
        figures = (
            marked(f"{x.ordinary:.1f}", rival != "dbguard" or x.ordinary >= targets[style])
            for style, x in by_style.items()
        )
        cells.append(" / ".join(figures))
    last = scores[options.rival[-1]].values()
    target = " / ".join(dict.fromkeys(str(targets[style]) for style in options.style))
    orders = " / ".join(marked(f"{x.orders:.1f}", x.orders >= 99.5) for x in last)
    return title, *cells, target, orders


def load_row(name, scores):
    runs = [score for by_style in scores.values() for score in by_style.values()]
    first, last = runs[0], runs[-1]
    guarded = marked(f"{last.p99:.2f}", last.p99 <= 1.2 * first.p99 + 0.05)
    return titles.LOADS.get(name, name), f"{first.p99:.2f}", guarded, last.unanswered


def turns(name, options):
    """Only dbguard runs in every style, and only in an outage. A healthy load has no expert."""
    for rival in options.rival:
        if name not in LOADS:
            yield from ((rival, x) for x in options.style[: None if rival == "dbguard" else 1])
        elif rival != "expert":
            yield rival, options.style[0]


def real(options):
    outages, culprits, loads = [], [], []
    with Arena(options.database) as arena:
        create_tables(arena.database)
        speed = turns_per_second(arena.database)
        for seed, name in enumerate(options.only or [*titles.OUTAGES, *titles.LOADS], options.seed):
            scores = defaultdict(dict)
            for rival, style in turns(name, options):
                case = draw(name, seed, tuple(options.pool or POOLS[style]))
                answers = run(arena, speed, case, style, rival)
                scores[rival][style] = score = generator.score(case, answers)
                print(case.name, seed, style, rival, score, file=sys.stderr)
                if options.late:
                    print(*filter(is_late, answers), sep="\n", file=sys.stderr)
            if name in LOADS:
                loads.append(load_row(name, scores))
                continue
            outages.append(outage_row(name, scores, options))
            if name in ("heavy-tenant", "flood", "heavy-sql"):
                done = (each[options.style[0]].culprit_done for each in scores.values())
                culprits.append((titles.OUTAGES[name][0], *done))
    rivals, database = [RIVALS[each] for each in options.rival], options.database
    for title, columns, rows in [
        ("outages", ("Outage", *rivals, "Target", "Orders"), outages),
        ("culprits", ("The culprit's requests that were done", *rivals), culprits),
        ("healthy", ("Load", f"{rivals[0]}, s", f"{rivals[-1]}, s", "Unanswered"), loads),
    ]:
        if rows:
            publish(f"{title}-{database}", columns, rows)


def is_late(answer):
    return answer.request.innocent and answer.seconds > answer.request.work + generator.IN_TIME


PARTS = {
    "real": real,
    "simulated": simulated.main,
    "diagnosis": diagnosis.simulated,
    "estimate": diagnosis.estimate,
    "real-diagnosis": diagnosis.real,
    "replicas": replicas.main,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--only", nargs="+", help=f"any, {', '.join([*FAULTS, *LOADS])}")
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--style", nargs="+", choices=POOLS, default=list(POOLS))
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--pool", nargs=2, type=int, metavar=("SIZE", "OVERFLOW"))
    parser.add_argument("--seed", type=int, default=9101)
    parser.add_argument("--late", action="store_true", help="list the late innocent requests")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
