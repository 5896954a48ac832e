"""Generated outages and healthy loads, on real servers or in simulation.

python -m benchmarks.outages [--only NAME[+NAME] ...] [--seed N ...] [--rival NAME ...]
python -m benchmarks.outages --simulated [--seed FIRST]
"""

import argparse
import contextlib
import gc
import itertools
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import uvloop

from benchmarks import generator, server_cases, simulated
from benchmarks.arena import Arena
from benchmarks.clients import play, turns_per_second
from benchmarks.generator import ORDERS, PAGES
from benchmarks.ordinary_app import create_tables
from benchmarks.report import publish
from tests.relay import Relay
from tests.servers import PgBouncer

RIVALS = ("none", "expert", "dbguard")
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


def tables(scores, options):
    def cell(name, rival, figure, form=".1f", total=mean):
        runs = (scores[name, rival, style] for style in options.style)
        return " / ".join(format(total(map(figure, each)), form) for each in runs if each)

    outages, loads, last = [], [], options.rival[-1]
    for name in options.only:
        if name in LOADS:
            slowest = [cell(name, rival, lambda s: s.p99, ".2f") for rival in options.rival]
            loads.append((name, *slowest, cell(name, last, lambda s: s.unanswered, "d", sum)))
        else:
            in_time = [cell(name, rival, lambda s: s.ordinary) for rival in options.rival]
            done = [cell(name, rival, lambda s: s.culprit_done, ".0f") for rival in options.rival]
            outages.append((name, *in_time, cell(name, last, lambda s: s.orders), *done))
    if outages:
        in_time, done = ([f"{x}: {y}" for y in options.rival] for x in ("In time, %", "Culprit"))
        columns = ("Outage", *in_time, f"Orders, %: {last}", *done)
        publish(f"outages-{options.database}", columns, outages)
    if loads:
        columns = ("Load", *(f"99th percentile, s: {rival}" for rival in options.rival))
        publish(f"healthy-{options.database}", (*columns, f"Unanswered: {last}"), loads)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*FAULTS, *LOADS]
    parser.add_argument("--only", nargs="+", default=names, help=f"any, {', '.join(names)}")
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--style", nargs="+", choices=POOLS, default=list(POOLS))
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--pool", nargs=2, type=int, metavar=("SIZE", "OVERFLOW"))
    parser.add_argument("--seed", nargs="+", type=int, default=[3001])
    parser.add_argument("--late", action="store_true", help="list the late innocent requests")
    parser.add_argument("--simulated", action="store_true", help="many seeds, without servers")
    options, scores = parser.parse_args(), defaultdict(list)
    if options.simulated:
        return simulated.main(options.seed[0])
    with Arena(options.database) as arena:
        create_tables(arena.database)
        speed = turns_per_second(arena.database)
        turns = itertools.product(options.only, options.seed, options.style, options.rival)
        for name, seed, style, rival in turns:
            case = draw(name, seed, tuple(options.pool or POOLS[style]))
            answers = run(arena, speed, case, style, rival)
            scores[name, rival, style].append(score := generator.score(case, answers))
            print(case.name, seed, style, rival, score, file=sys.stderr)
            for each in answers if options.late else ():
                if each.request.innocent and each.seconds > each.request.work + generator.IN_TIME:
                    print(each, file=sys.stderr)
    return tables(scores, options)


if __name__ == "__main__":
    main()
