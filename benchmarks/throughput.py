"""Healthy throughput through uvicorn: cache hits, short queries, and a pool that is the limit.

Capacity can only be found by a closed loop, so wrk is the client here, on the database's core.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
from collections import defaultdict

import uvloop

from benchmarks import functions, overhead
from benchmarks.arena import DATABASE_CORE, Arena
from benchmarks.report import publish, spread

HITS = {"ttl": 3600}
CACHES = ("cashews", "fastapi-cache2", "dbguard")
SHORT = ("none", "least", "dbguard")
# A title, a path, how many clients, the settings, and the rivals.
CONTESTS = {
    "local": (
        "Local hits, 2 kB",
        "/feed/1",
        32,
        {**HITS, "redis": None},
        ("bare", "bare, in FastAPI", *CACHES, "dbguard, wrapped"),
    ),
    "redis": ("Hits from Redis, 2 kB", "/feed/1", 32, {**HITS, "local": False}, CACHES),
    "redis-cors": (
        "The same behind CORS middleware",
        "/feed/1",
        32,
        {**HITS, "local": False, "cors": True},
        ("cashews", "dbguard"),
    ),
    "short": ("Short queries, async, 8 clients", "/product", 8, {}, SHORT),
    "short-sync": (
        "Short queries, sync, 8 clients",
        "/product",
        8,
        {"style": "sync"},
        SHORT,
    ),
    "crowd": ("Short queries, async, 32 clients", "/product", 32, {}, SHORT),
    "crowd-sync": ("Short queries, sync, 32 clients", "/product", 32, {"style": "sync"}, SHORT),
    "deep": ("Short queries, async, 400 clients", "/product", 400, {}, SHORT),
    "deep-sync": ("Short queries, sync, 400 clients", "/product", 400, {"style": "sync"}, SHORT),
    "pool": ("20 ms queries, async", "/nap", 32, {}, ("expert", "dbguard")),
    "pool-sync": ("20 ms queries, sync", "/nap", 32, {"style": "sync"}, ("expert", "dbguard")),
}
IN_PROCESS = {"functions": functions.main, "overhead": overhead.main}
# Each client asks for its own key, or dbguard would answer them all with one look-up.
KEYS = "n = 0; request = function() n = (n + 1) % 200; return wrk.format(nil, '/feed/' .. n) end"


def wrk(url, clients, script):
    """Requests a second, how many were refused, and the slowest in milliseconds."""
    pinned = ["taskset", "--cpu-list", str(DATABASE_CORE)]
    options = ["-t1", f"-c{clients}", "-d2s", *(["-s", script] if "/feed" in url else [])]
    text = subprocess.run(
        [*pinned, "wrk", *options, url], capture_output=True, text=True, check=True
    ).stdout
    refused = re.search(r"Non-2xx or 3xx responses: (\d+)", text)
    slowest, unit = re.search(r"Latency\s+\S+\s+\S+\s+([\d.]+)(\w+)", text).groups()
    return (
        float(re.search(r"Requests/sec:\s+(\S+)", text)[1]),
        int(refused[1]) if refused else 0,
        float(slowest) * {"us": 0.001, "ms": 1, "s": 1000}[unit],
    )


def contest(arena, repeats, title, path, clients, settings, names):
    (script := arena.redis.folder / "keys.lua").write_text(KEYS)
    rates, refused, slowest = defaultdict(list), defaultdict(int), defaultdict(list)
    with contextlib.ExitStack() as started:
        started.callback(arena.clear)
        addresses = {n: started.enter_context(arena.worker(n, **settings)) for n in names}
        for repeat in range(repeats + 1):
            for name, address in addresses.items():
                rate, errors, worst = wrk(address + path, clients, script)
                if repeat:
                    rates[name].append(rate)
                    refused[name] += errors
                    slowest[name].append(worst)
        for name in names:
            ratios = [
                ours / theirs for ours, theirs in zip(rates["dbguard"], rates[name], strict=True)
            ]
            figures = spread(rates[name]), spread(ratios, ".2f"), spread(slowest[name])
            yield title, name, *figures, refused[name]


def main():
    names = [*CONTESTS, *IN_PROCESS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        sys.exit("This needs wrk. On Debian or Ubuntu: sudo apt-get install wrk")
    if contests := [CONTESTS[key] for key in options.only if key in CONTESTS]:
        with Arena() as arena:
            rows = [row for each in contests for row in contest(arena, options.repeats, *each)]
        columns = ("Requests a second", "dbguard's ratio", "Slowest, ms", "Refused")
        publish("throughput", ("Load", "Defence", *columns), rows)
    for key in options.only:
        if key in IN_PROCESS:
            uvloop.run(IN_PROCESS[key]())


if __name__ == "__main__":
    main()
