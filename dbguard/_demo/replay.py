"""Plays each outage with and without the guard, and shows what the shop's customers saw."""

import asyncio
import contextlib
import math
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic

import redis
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from dbguard._demo import database
from dbguard._demo.outages import HOME, ORDERS, OUTAGES, Outage
from dbguard._demo.server import DemoError, serve
from dbguard._demo.traffic import IN_TIME, Result, Stream, Traffic
from dbguard._shared.redis.address import Address, command
from dbguard._shared.redis.store import key_prefix

__all__ = ["DemoError", "keep_serving", "run"]

OUTAGE_AT = 1
COUNTED_FROM = 3
SECONDS = 6
"""In seconds from a run's start: when the outage begins, when counting begins, and the end."""
GIVE_UP_AFTER = 10.0
"""Seconds after which a customer hangs up."""
SERVES_FOR = 3600.0
"""Seconds after which `--serve` stops by itself, in case it has been forgotten."""
SHOPS = {"Unguarded": False, "With dbguard": True}


def run(database_url: str | None, redis_url: str | None) -> None:
    console = Console(highlight=False)
    table = Table(f"Answered within {IN_TIME * 1000:.0f} ms")
    table.caption = f"From {COUNTED_FROM - OUTAGE_AT} s after each outage began."
    for name in SHOPS:
        table.add_column(name, justify="right")
    with database.prepared(database_url) as (url, prefix), _redis(redis_url, prefix):
        console.print(f"A shop has {database.POOL} database connections, and three bad days.")
        for outage in OUTAGES:
            console.print(f"\n[bold]{outage.title}.[/] {outage.story}")
            runs = []
            for name, guarded in SHOPS.items():
                with _shop(url, prefix, redis_url, guarded=guarded) as (address, _):
                    runs.append(asyncio.run(_play(name, outage, address, console)))
            _add_rows(table, outage, runs)
    console.print()
    console.print(table)


def keep_serving(name: str, database_url: str | None, redis_url: str | None) -> None:
    by_name = {outage.name: outage for outage in OUTAGES}
    if (outage := by_name.get(name.strip().lower())) is None:
        raise DemoError(f"no outage is called {name!r}. There are: {', '.join(by_name)}.")
    with (
        database.prepared(database_url) as (url, prefix),
        _redis(redis_url, prefix),
        _shop(url, prefix, redis_url, guarded=True) as (address, token),
    ):
        print(
            f"{outage.title}. {outage.story}\nIt begins in {OUTAGE_AT} s. Ctrl-C stops it.\n\n"
            f"  Status page: {address}/status/#token={token}\n"
            f"  Metrics:     {address}/metrics/\n\n"
            f"  export DBGUARD_URL={address}/status DBGUARD_TOKEN={token}\n"
            "  dbguard status",
            flush=True,
        )
        asyncio.run(_overload(address, outage))


async def _overload(address: str, outage: Outage) -> None:
    traffic, ends = Traffic([address], GIVE_UP_AFTER), monotonic() + SERVES_FOR
    async with traffic.session:
        await _warm_up(traffic)
        await traffic.run(outage.innocent, OUTAGE_AT, seed=0)
        await traffic.send_to_all("POST", f"/outage/{outage.name}")
        while (left := ends - monotonic()) > 0:
            streams = [*outage.innocent, *outage.culprits]
            await traffic.run_and_leave(streams, min(left, 600), seed=int(left))
            traffic.results.clear()


async def _warm_up(traffic: Traffic) -> None:
    for city in range(database.CITIES):  # The shop has been up for a while.
        await traffic.send_to_all("GET", f"/home/{city}")


@contextlib.contextmanager
def _shop(
    url: str, prefix: str, redis_url: str | None, *, guarded: bool
) -> Iterator[tuple[str, str]]:
    """Runs the shop, and yields its address and the token of its status app."""
    token = secrets.token_hex(12)
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "DBGUARD_DEMO_URL": url,
            "DBGUARD_DEMO_PREFIX": prefix,
            "DBGUARD_DEMO_GUARDED": "1" * guarded,
            "DBGUARD_DEMO_REDIS": redis_url or "",
            "DBGUARD_DEMO_TOKEN": token,
            "DBGUARD_JOB_DIR": folder,
            "DBGUARD_MODE": "enforce",
        }
        with serve("dbguard._demo.shop:create_app", environment) as (address, _):
            yield address, token


@contextlib.contextmanager
def _redis(url: str | None, name: str) -> Iterator[None]:
    """Checks that Redis is there, and afterwards removes the keys of the guard called `name`."""
    if url is None:
        yield
        return
    prefix = key_prefix(name)
    try:
        address = Address(url)
        address.connect(prefix).disconnect()
    except ValueError as error:
        raise DemoError(f"--redis-url: {error}") from None
    except (redis.RedisError, OSError) as error:
        raise DemoError(f"could not connect to Redis: {error}") from None
    try:
        yield
    finally:
        with contextlib.suppress(redis.RedisError):  # They expire by themselves too.
            connection, cursor = address.connect(prefix, blocks_for=5), b"0"
            while True:
                cursor, keys = command(
                    connection, "SCAN", cursor, "MATCH", f"{prefix}*", "COUNT", 1000
                )
                if keys:
                    command(connection, "DEL", *keys)
                if cursor == b"0":
                    break
            connection.disconnect()


async def _play(name: str, outage: Outage, address: str, console: Console) -> list[Result]:
    traffic = Traffic([address], GIVE_UP_AFTER)
    columns = (
        TextColumn("{task.description:<12}"),
        BarColumn(20),
        TextColumn("{task.fields[now]}"),
    )
    async with traffic.session:
        await _warm_up(traffic)
        with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
            bar = progress.add_task(name, total=SECONDS, now="")
            culprits = [replace(stream, start=OUTAGE_AT) for stream in outage.culprits]
            playing = asyncio.create_task(
                traffic.run_and_leave([*outage.innocent, *culprits], SECONDS, seed=1)
            )
            await asyncio.sleep(0)
            for second in range(1, SECONDS + 1):
                await traffic.until(second)
                if second == OUTAGE_AT:
                    await traffic.send_to_all("POST", f"/outage/{outage.name}")
                now = _status(traffic, "outage" if second > OUTAGE_AT else "calm")
                progress.update(bar, completed=second, now=now)
                if not console.is_terminal:
                    console.print(f"{name}, {second:2d} s: {now}")
            await playing
    return [result for result in traffic.results if result.due >= COUNTED_FROM]


def _status(traffic: Traffic, phase: str) -> str:
    since = monotonic() - traffic.began - 1
    served = sum(
        result.in_time and result.name == ORDERS.name and result.due + result.seconds > since
        for result in traffic.results
    )
    return f"{phase}, orders served in time in the last second: {served}"


def _add_rows(table: Table, outage: Outage, runs: Sequence[list[Result]]) -> None:
    def row(title: str, stream: Stream, counts: Callable[[Result], bool]) -> None:
        own = [[result for result in run if result.name == stream.name] for run in runs]
        shares = (math.floor(1000 * sum(map(counts, each)) / len(each)) / 10 for each in own)
        table.add_row(title, *(f"{share}%" for share in shares))

    table.add_row(outage.title, style="bold")
    for stream in outage.innocent:
        row(f"  {stream.name}", stream, lambda result: result.in_time)
    if HOME in outage.innocent:
        row("    as a stale copy", HOME, lambda result: result.degraded == "stale")
    table.add_section()
