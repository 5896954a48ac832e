"""The `dbguard` command."""

import argparse
import signal
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dbguard", description="Keeps an app's core flows alive under database overload."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="replay an outage against a small shop, unguarded and then guarded",
        description="Replays an outage against a small shop, in about 30 seconds.",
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
    options = parser.parse_args(arguments)
    try:
        from dbguard._demo import replay  # noqa: PLC0415 (needs the extra)
    except ModuleNotFoundError as error:
        print(
            f"dbguard: the demo needs {error.name}. In dbguard's checkout, run: "
            'pip install ".[demo]"',
            file=sys.stderr,
        )
        return 1
    # Both unwind the demo, which stops its server and removes its tables.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        replay.run(options.database_url, options.redis_url)
    except replay.DemoError as error:
        print(f"dbguard: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
