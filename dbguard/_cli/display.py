"""What the commands print."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dbguard._core.log import printable
from dbguard._monitoring.diagnosis import duration
from dbguard._monitoring.snapshot import Snapshot

ROWS = 10


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        made.add_column(column, overflow="fold")
    for row in rows:
        made.add_row(*(Text("-" if cell is None else printable(cell)) for cell in row))
    return made if made.row_count else Group()


def status(seen: Snapshot) -> RenderableType:
    return Group(*_heading(seen), Text(), *_tables(seen))


def _heading(seen: Snapshot) -> Iterator[Text]:
    calm = seen.diagnosis.kind == "calm"
    yield Text(printable(seen.diagnosis.sentence), "bold green" if calm else "bold red")
    workers = f"{len(seen.workers)} of {seen.workers_alive} workers, Redis {seen.cache.redis}"
    if seen.cache.redis == "none":
        workers = "one worker only, without Redis"
    yield Text(printable(f"{seen.name}: mode {seen.mode}, {workers}"))
    for control in seen.controls:
        yield Text(printable(f"In force: {control}"), "yellow")
    for name, why in seen.cache.uncached.items():
        yield Text(printable(f"{name} is not cached when {why}"))


def _tables(seen: Snapshot) -> Iterator[RenderableType]:
    yield table(
        "Engines",
        ("Engine", "Breaker", "Held", "Waiting", "Pools", "max_connections"),
        (
            (e.name, e.breaker, e.held, e.waiting, e.pool_size, e.max_connections)
            for e in seen.engines
        ),
    )
    observed = seen.mode == "observe"
    lanes = sorted(seen.lanes, key=lambda x: (-x.held - x.waiting, -x.refused - x.would_refuse))
    yield table(
        "Busiest lanes",
        (
            "Lane",
            "Tier",
            "Breaker",
            "Held",
            "Waiting",
            "Limit",
            "Would refuse" if observed else "Refused",
        ),
        (
            (
                x.name,
                x.tier,
                x.breaker,
                x.held,
                x.waiting,
                x.limit,
                x.would_refuse if observed else x.refused,
            )
            for x in lanes[:ROWS]
        ),
    )
    yield table(
        "Oldest holders",
        ("Lane", "Age", "In SQL", "Taken at", "Running"),
        (
            (
                h.lane,
                duration(h.age),
                f"{h.sql_share:.0%}",
                h.taken_at,
                "leaked" if h.leaked else h.statement,
            )
            for h in seen.holders[:ROWS]
        ),
    )
    yield table(
        "Costliest statements",
        ("Total", "Calls", "Lanes", "Statement"),
        (
            (duration(s.seconds), s.calls, ", ".join(s.lanes), s.fingerprint)
            for s in seen.statements[:ROWS]
        ),
    )
    yield table(
        "Jobs",
        ("Job", "Every", "Running for", "Last success", "Failed", "Skipped"),
        (
            (
                job.name + " (paused)" * job.paused,
                *(
                    None if s is None else duration(s)
                    for s in (job.every, job.running_for, job.success_age)
                ),
                *(job.counts.get(outcome, 0) for outcome in ("failed", "skipped")),
            )
            for job in seen.jobs
        ),
    )
