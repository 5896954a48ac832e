"""How often the diagnosis is true, and how far off `dbguard report` is, over generated cases.

python -m benchmarks.diagnosis simulated|estimate|real [--seeds FIRST COUNT] [--only NAME ...]

Each seed draws one case, and the seeds take the faults and the healthy loads in turn.
"""

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace

import httpx
import uvloop
from starlette.middleware import Middleware

from benchmarks import clients, ordinary_app
from benchmarks.arena import Arena
from benchmarks.generator import FAULT_AT, FAULTS, LOADS, healthy, outage
from benchmarks.report import publish
from dbguard._demo.server import serve
from tests.monitoring.simulation import NAMED_WITHIN, Enforced, Observed, judge

UNTIL = 14.0
"""Seconds from the start of a case until its last reading. Its fault lasts a second longer."""
MODES = {"enforce": Enforced, "observe": Observed}
COUNTS = ("held_back", "refused", "cancelled")
SIGNED = {"authorization": "Bearer letmein"}


def draw(name, seed, pool=None):
    return outage(seed, [name], pool) if name in FAULTS else healthy(seed, name)


def marks(case, readings):
    """Count readings, each a time, a kind and a culprit, as `right`, `missed` or `victim`."""
    counts = Counter()
    for at, kind, culprit in readings:
        if case.name in LOADS:
            mark = "right" if kind == "calm" else "missed"
        elif at >= FAULT_AT + NAMED_WITHIN:
            route = re.search(r"/(\d+)", culprit or "")
            mark = judge(case, kind, int(route[1]) if route else (culprit or "").lstrip("@"))
        else:
            continue
        counts.update([mark] + [f"{kind} {culprit}"] * (mark != "right"))
    return counts


def publish_marks(title, found):
    for mode, (group, names) in itertools.product(MODES, (("faults", FAULTS), ("loads", LOADS))):
        found[f"All {group}", mode] = sum((found[name, mode] for name in names), Counter())
    rows = [
        (*key, total, f"{100 * counts['right'] / total:.1f}", counts["victim"])
        for key, counts in found.items()
        if (total := counts["right"] + counts["missed"] + counts["victim"])
    ]
    publish(title, ("Case", "Mode", "Readings", "Right %", "Blame a victim"), rows)


def simulated(turns, _):
    found = defaultdict(Counter)
    for (name, seed), mode in itertools.product(turns, MODES):
        played = MODES[mode](case := draw(name, seed), UNTIL).play()
        found[name, mode] += marks(case, ((at, x.kind, x.culprit) for at, x in played.readings))
    publish_marks("diagnosis-simulated", found)


def estimate(turns, _):
    """What `observe` counts, beside what `enforce` does with the same requests."""
    sums = defaultdict(Counter)
    for (name, seed), mode in itertools.product((x for x in turns if x[0] in FAULTS), MODES):
        for item, count in MODES[mode](draw(name, seed), UNTIL).play().counts.items():
            for row in (name, "All"):
                sums[row][item.what, mode] += count
    rows = [
        (name, *(f"{n[x, 'observe']} / {n[x, 'enforce']}" for x in (*COUNTS, "late")))
        for name, n in sorted(sums.items(), key=lambda item: item[0] == "All")
    ]
    columns = ("Held back", "Refused", "Cancelled", "Innocent and late")
    publish("diagnosis-estimate", ("Observe / enforce", *columns), rows)


def create_app():
    """The generator's app, with a status app and with names for its callers."""
    app = ordinary_app.create_app()
    guard = app.user_middleware[0].kwargs["guard"]

    def naming(app):
        def named(scope, receive, send):
            credential = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
            guard.set_caller(f"@{credential.removeprefix('Bearer ')}")
            return app(scope, receive, send)

        return named

    app.user_middleware.append(Middleware(naming))
    app.mount("/status", guard.status_app(token="letmein"))
    return app


def play(addresses, case, database, speed):
    """Readings go to each worker in turn, as from a load balancer."""
    times, readings = [number / 2 for number in range(2, int(2 * UNTIL))], []

    def read():
        address = addresses[len(readings) % len(addresses)]
        found = http.get(f"{address}/status/snapshot").json()["diagnosis"]
        readings.append((times[len(readings)], found["kind"], found["culprit"]))

    case = replace(case, events=[(at, "read") for at in times], ends=UNTIL)
    with httpx.Client(headers=SIGNED, trust_env=False) as http:
        uvloop.run(clients.play(addresses, case, database, speed, {"read": read}))
    return readings


def real(turns, options):
    found = defaultdict(Counter)
    with Arena(options.database) as arena:
        ordinary_app.create_tables(arena.database)
        speed = clients.turns_per_second(arena.database)
        for (name, seed), mode in itertools.product(turns, options.mode):
            case, style = draw(name, seed, (10, 10)), options.style or ("async", "sync")[seed % 2]
            pool = [each // options.workers for each in case.pool]
            settings = {"name": "dbguard", "url": arena.database.url(), "style": style}
            settings |= {"pool": pool, "timeout": case.pool_timeout, "critical": True}
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as workers:
                given = {"RIVAL": json.dumps(settings), "DBGUARD_MODE": mode}
                given["DBGUARD_JOB_DIR"] = folder
                addresses = [
                    workers.enter_context(serve("benchmarks.diagnosis:create_app", given))[0]
                    for _ in range(options.workers)
                ]
                readings = play(addresses, case, arena.database, speed)
            arena.clear()
            found[name, mode] += (counts := marks(case, readings))
            print(name, seed, style, mode, dict(counts), file=sys.stderr)
    publish_marks(f"diagnosis-{options.database}", found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["simulated", "estimate", "real"])
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=[1000, 29], metavar=("FIRST", "COUNT")
    )
    parser.add_argument("--only", nargs="+", choices=[*FAULTS, *LOADS], default=[*FAULTS, *LOADS])
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--style", choices=["async", "sync"], help="by default, each in turn")
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    first, count = options.seeds
    turns = list(zip(itertools.cycle(options.only), range(first, first + count)))
    {"simulated": simulated, "estimate": estimate, "real": real}[options.what](turns, options)


if __name__ == "__main__":
    main()
