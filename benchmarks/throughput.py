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
from operator import truediv
from statistics import median

import uvloop

from benchmarks import functions, overhead
from benchmarks.arena import DATABASE_CORE, Arena
from benchmarks.report import marked, publish

HITS = {"ttl": 3600}
CACHES = ("cashews", "fastapi-cache2", "dbguard")
SHORT = ("none", "least", "dbguard")
SYNC = {"style": "sync"}
# A title, a path, how many clients, the settings, the rivals, and the target against the first.
CONTESTS = {
    "local": (
        "Hits of 2 kB from memory",
        "/feed/1",
        32,
        {**HITS, "redis": None},
        (*CACHES, "dbguard, wrapped", "bare, in FastAPI"),
        3,
    ),
    "redis": ("Hits from Redis", "/feed/1", 32, {**HITS, "local": False}, CACHES, 1),
    "redis-cors": (
        "The same behind CORS",
        "/feed/1",
        32,
        {**HITS, "local": False, "cors": True},
        ("cashews", "dbguard"),
        1,
    ),
    "short": ("`SELECT 1`, async, 8 clients", "/product", 8, {}, SHORT, 0.97),
    "short-sync": ("`SELECT 1`, sync, 8 clients", "/product", 8, SYNC, SHORT, 0.97),
    "crowd": ("`SELECT 1`, async, 32 clients", "/product", 32, {}, SHORT, 0.95),
    "crowd-sync": ("`SELECT 1`, sync, 32 clients", "/product", 32, SYNC, SHORT, 0.95),
    "deep": ("`SELECT 1`, async, 400 clients", "/product", 400, {}, SHORT, 0.95),
    "deep-sync": ("`SELECT 1`, sync, 400 clients", "/product", 400, SYNC, SHORT, 0.95),
    "pool": ("Queries of 20 ms, async", "/nap", 32, {}, ("expert", "dbguard"), 1),
}
IN_PROCESS = {"functions": functions.main, "overhead": overhead.main}
# Each client asks for its own key, or dbguard would answer them all with one look-up.
KEYS = "n = 0; request = function() n = (n + 1) % 200; return wrk.format(nil, '/feed/' .. n) end"


def wrk(url, clients, script):
    """Requests a second. A run in which any was refused counts for nothing."""
    pinned = ["taskset", "--cpu-list", str(DATABASE_CORE)]
    options = ["-t1", f"-c{clients}", "-d2s", *(["-s", script] if "/feed" in url else [])]
    text = subprocess.run(
        [*pinned, "wrk", *options, url], capture_output=True, text=True, check=True
    ).stdout
    if refused := re.search(r"Non-2xx or 3xx responses: (\d+)", text):
        sys.exit(f"{url} refused {refused[1]} requests")
    return float(re.search(r"Requests/sec:\s+(\S+)", text)[1])


def contest(arena, repeats, title, path, clients, settings, names, target):
    (script := arena.redis.folder / "keys.lua").write_text(KEYS)
    rates = defaultdict(list)
    with contextlib.ExitStack() as started:
        started.callback(arena.clear)
        addresses = {n: started.enter_context(arena.worker(n, **settings)) for n in names}
        for _ in range(repeats + 1):
            for name, address in addresses.items():
                rates[name].append(wrk(address + path, clients, script))
    peer = rates.pop(names[0])[1:]  # The first round only warms up.
    ratios = {name: median(map(truediv, own[1:], peer)) for name, own in rates.items()}
    ours = ratios.pop("dbguard")
    others = "; ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    rival = f"{names[0]} {median(peer):,.0f}"
    return title, rival, marked(f"{ours:.2f}", ours >= target), target, others


def main():
    names = [*CONTESTS, *IN_PROCESS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        sys.exit("This needs wrk. On Debian or Ubuntu: sudo apt-get install wrk")
    if contests := [CONTESTS[key] for key in options.only if key in CONTESTS]:
        with Arena() as arena:
            rows = [contest(arena, options.repeats, *each) for each in contests]
        columns = ("Load", "Peer, requests a second", "dbguard", "Target", "Others")
        publish("throughput", columns, rows)
    for key in options.only:
        if key in IN_PROCESS:
            uvloop.run(IN_PROCESS[key]())


if __name__ == "__main__":
    main()
