"""The `dbguard` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from dbguard._cli.failure import Failure

_CONTROLS = {
    "degrade": ("ROUTE", "answer a route, such as 'GET /feed/{city}', or a caller without the app"),
    "restore": ("ROUTE", "undo degrade"),
    "pause": ("JOB", "skip a job's runs, and end the one that is alive"),
    "resume": ("JOB", "undo pause"),
    "invalidate": ("TAG", "remove the cached entries that have a tag"),
    "mode": ("MODE", "switch to enforce, observe or off, or back to default"),
    "cancel": ("SESSION", "end a database session that blocks others, and roll it back"),
}
_UNITS = {"seconds": 1, "secs": 1, "minutes": 60, "mins": 60, "hours": 3600, "days": 86_400}
_EXITS = (
    "exit status: 0 done, or calm; 1 failed; 2 bad usage; 3 status found an overload; "
    "4 a control reached only one worker, or its outcome is unknown"
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Both signals raise KeyboardInterrupt, so the demo stops its server and removes its tables.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A command's module is imported only now, so that each command loads only what it needs.
    module, _, function = options.run.partition(":")
    try:
        status: int = getattr(import_module(f"{__name__}.{module}"), function)(options)
    except Failure as failure:
        print(f"dbguard: {failure}", file=sys.stderr)
        return failure.status
    except KeyboardInterrupt:
        return 130
    return status


def _seconds(text: str) -> float:
    """Parse a duration such as `1h30m`. A unit may be any start of a name in `_UNITS`."""
    parts = re.findall(r"(\d+(?:\.\d+)?)([a-z]+)", compact := "".join(text.lower().split()))
    units = [next((s for name, s in _UNITS.items() if name.startswith(u)), 0) for _, u in parts]
    if not parts or 0 in units or "".join(map("".join, parts)) != compact:
        raise argparse.ArgumentTypeError(f"{text!r} is no duration such as 90s, 15m, 2h or 1h30m")
    return sum(float(number) * unit for (number, _), unit in zip(parts, units, strict=True))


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
        control = command(name, "remote:control", purpose)
        control.set_defaults(caller=None, seconds=None, yes=False)
        for_callers = name in ("degrade", "restore")
        control.add_argument("target", nargs="*" if for_callers else "+", metavar=target)
        if for_callers:
            control.add_argument("--caller", metavar="ID", help="a caller, as `status` names it")
        if name in ("degrade", "pause", "mode"):
            meaning = "lift it after that long, such as 90s, 15m or 2h"
            control.add_argument(
                "--for", dest="seconds", type=_seconds, metavar="DURATION", help=meaning
            )
        if name in ("degrade", "cancel"):
            control.add_argument("-y", "--yes", action="store_true", help="ask for no confirmation")
    incidents = command("incidents", "remote:incidents", "list the incidents, or print one")
    incidents.add_argument("id", nargs="?", help="print this one, or `latest`, as Markdown")
    incidents.add_argument("--json", action="store_true", help="print JSON instead")
    report = command("report", "remote:report", "estimate what enforce would have changed")
    report.add_argument("--json", action="store_true", help="print JSON instead")
    routes = command("routes", "routes:routes", "print each route's tier and policy")
    routes.add_argument("app", metavar="MODULE:APP", help="as given to uvicorn, such as main:app")
    routes.add_argument("--factory", action="store_true", help="APP is a function that makes it")
    demo = command(
        "demo", "demo:demo", "replay three outages in a small shop, unguarded and guarded"
    )
    demo.add_argument(
        "--serve",
        nargs="?",
        const="avalanche",
        metavar="NAME",
        help="instead keep one outage going for an hour, to show the status page: "
        "avalanche (the default), tenant or lock",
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
