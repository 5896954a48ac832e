"""The `dbguard` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from dbguard._cli.failure import Failure

_CONTROLS = {
    "degrade": ("ROUTE", "answer a route, such as 'GET /feed/{city}', without the app"),
    "restore": ("ROUTE", "undo degrade"),
    "pause": ("JOB", "skip a job's runs, and end the one that is alive"),
    "resume": ("JOB", "undo pause"),
    "invalidate": ("TAG", "remove the cached entries that have a tag"),
    "mode": ("MODE", "switch to enforce, observe or off, or back to default"),
}
_EXITS = (
    "exit status: 0 done, or calm; 1 failed; 2 bad usage; 3 status found an overload; "
    "4 a control reached only one worker"
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Both unwind the demo, which stops its server and removes its tables.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    module, _, function = options.run.partition(":")
    try:
        status: int = getattr(import_module(f"{__name__}.{module}"), function)(options)
    except Failure as failure:
        print(f"dbguard: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dbguard",
        description="Keeps an app's core flows alive under database overload.",
        epilog=_EXITS,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        made = commands.add_parser(name, help=purpose, description=description, epilog=_EXITS)
        made.set_defaults(run=run)
        if run.startswith("remote"):
            for option, meaning in (
                ("url", "where the status app is mounted"),
                ("token", "its token"),
            ):
                variable = f"DBGUARD_{option.upper()}"
                given = os.environ.get(variable)
                meaning = f"{meaning} (default: ${variable})"
                made.add_argument(f"--{option}", default=given, required=not given, help=meaning)
        return made

    status = command("status", "remote:status", "show the diagnosis, and who holds the connections")
    status.add_argument("--json", action="store_true", help="print the whole snapshot, on one line")
    status.add_argument("--watch", action="store_true", help="refresh each second until Ctrl-C")
    for name, (target, purpose) in _CONTROLS.items():
        command(name, "remote:control", purpose).add_argument("target", nargs="+", metavar=target)
    routes = command("routes", "routes:routes", "print each route's tier and policy")
    routes.add_argument("app", metavar="MODULE:APP", help="as given to uvicorn, such as main:app")
    routes.add_argument("--factory", action="store_true", help="APP is a function that makes it")
    demo = command(
        "demo", "demo:demo", "replay three outages in a small shop, unguarded and guarded"
    )
    demo.add_argument(
        "--serve",
        action="store_true",
        help="instead keep the guarded shop overloaded for an hour, to show its status page",
    )
    demo.add_argument(
        "--database-url",
        metavar="URL",
        help="a PostgreSQL or MariaDB database, in which the demo makes and then removes "
        "tables of its own (default: a temporary SQLite file)",
    )
    demo.add_argument(
        "--redis-url",
        metavar="URL",
        help="a Redis for the guard's cache; the demo removes its keys (default: no Redis)",
    )
    return parser
