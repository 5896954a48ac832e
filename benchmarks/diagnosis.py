"""How often the diagnosis is true, and how far off `dbguard report` is, over generated cases.

Each seed draws one case, and the seeds take the faults and the healthy loads in turn.
"""

import contextlib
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
from benchmarks.report import marked, publish
from benchmarks.simulated import on_all_cores
from dbguard._demo.server import serve
from tests.monitoring.simulation import NAMED_WITHIN, Enforced, Observed, judge

UNTIL = 14.0
"""Seconds from the start of a case until its last reading. Its fault lasts a second longer."""
MODES = {"enforce": Enforced, "observe": Observed}
COUNTS = ("held_back", "refused", "cancelled")
ON_SERVERS = ("heavy-tenant", "slow-calls", "hot-row", "lock-queue", "slow-route", "uneven")
WORKERS = 2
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


def turns_of(options, names, rounds):
    names = (options.only or names) * rounds
    return [(name, seed, mode) for seed, name in enumerate(names, options.seed) for mode in MODES]


def publish_marks(title, turns, marks):
    found = defaultdict(Counter)
    for (name, _, mode), counts in zip(turns, marks, strict=True):
        found[name in FAULTS, mode] += counts

    def right(counts, target):
        total = counts["right"] + counts["missed"] + counts["victim"]
        share = 100 * counts["right"] / max(1, total)
        return f"{marked(f'{share:.1f}%', share >= target)} of {total:,}"

    victims = [found[True, mode]["victim"] for mode in MODES]
    rows = [
        ("Name the true cause", *(right(found[True, mode], 98) for mode in MODES), "98%"),
        ("Blame a victim", *(marked(each, not each) for each in victims), 0),
        ("Call a healthy load calm", *(right(found[False, mode], 100) for mode in MODES), "100%"),
    ]
    publish(title, ("Readings that", *(f"`{mode}`" for mode in MODES), "Target"), rows)


def read_in_simulation(name, seed, mode):
    played = MODES[mode](case := draw(name, seed), UNTIL).play()
    return marks(case, ((at, each.kind, each.culprit) for at, each in played.readings))


def count_in_simulation(name, seed, mode):
    counts = MODES[mode](draw(name, seed), UNTIL).play().counts
    return sum((Counter({(item.what, mode): n}) for item, n in counts.items()), Counter())


def simulated(options):
    turns = turns_of(options, [*FAULTS, *LOADS], 7)
    publish_marks("diagnosis-simulated", turns, on_all_cores(read_in_simulation, turns))


def estimate(options):
    """What `observe` counts, beside what `enforce` does with the same requests."""
    sums = sum(on_all_cores(count_in_simulation, turns_of(options, [*FAULTS], 2)), Counter())
    rows = [
        (what.replace("_", " ").capitalize(), *(f"{sums[what, x]:,}" for x in reversed(MODES)))
        for what in COUNTS
    ]
    publish("diagnosis-estimate", ("Requests", "Estimated in `observe`", "Done in `enforce`"), rows)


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


def real(options):
    turns, found = turns_of(options, ON_SERVERS, 1), []
    with Arena(options.database) as arena:
        ordinary_app.create_tables(arena.database)
        speed = clients.turns_per_second(arena.database)
        for name, seed, mode in turns:
            case, style = draw(name, seed, (10, 10)), options.style[seed % len(options.style)]
            pool = [each // WORKERS for each in case.pool]
            settings = {"name": "dbguard", "url": arena.database.url(), "style": style}
            settings |= {"pool": pool, "timeout": case.pool_timeout, "critical": True}
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as workers:
                given = {"RIVAL": json.dumps(settings), "DBGUARD_MODE": mode}
                given["DBGUARD_JOB_DIR"] = folder
                addresses = [
                    workers.enter_context(serve("benchmarks.diagnosis:create_app", given))[0]
                    for _ in range(WORKERS)
                ]
                readings = play(addresses, case, arena.database, speed)
            arena.clear()
            found.append(marks(case, readings))
            print(name, seed, style, mode, dict(found[-1]), file=sys.stderr)
    publish_marks(f"diagnosis-{options.database}", turns, found)
