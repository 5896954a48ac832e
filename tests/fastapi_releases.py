"""Checks that an app with included routers is guarded on each release in `fastapi_releases.txt`.

Arguments select releases by the start of their number, such as `0.141`. Only FastAPI and Starlette
are installed for each one. Everything else comes from the environment that runs this script.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

# These are imported once, before the processes are forked. None of them imports Starlette.
SHARED = ("httpx", "prometheus_client", "pydantic.main", "redis", "sqlalchemy.orm", "sqlglot")
SECONDS_EACH = 120


def failure_on(pins):
    """Runs in a process of its own. Returns a traceback, or None if all is well."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            uv = [os.environ.get("UV", "uv"), "pip", "install", "--python", sys.executable]
            options = ["--quiet", "--no-deps", "--no-compile-bytecode", "--target", folder]
            subprocess.run([*uv, *options, *pins], check=True)
            sys.path.insert(0, folder)
            for name, _, version in (pin.partition("==") for pin in pins):
                assert importlib.import_module(name).__version__ == version
            importlib.import_module("tests.included_routers").check(folder)
        except Exception:
            return traceback.format_exc()
    return None


def main(wanted):
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    starts = tuple(f"fastapi=={each}" for each in wanted or [""])
    releases = [line.split() for line in lines if line.startswith(starts)]
    for name in SHARED:
        importlib.import_module(name)
    warnings.filterwarnings("ignore", "Using `httpx` with `starlette.testclient`")
    failed = 0
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        failures = pool.imap(failure_on, releases)
        for pins in releases:
            if failure := failures.next(SECONDS_EACH):
                failed += 1
                print(*pins, f"failed:\n{failure}", flush=True)
    print(f"{len(releases) - failed} of {len(releases)} releases of FastAPI passed")
    return 1 if failed or not releases else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
