"""What the commands print."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dbguard._cli.postmortem import moment
from dbguard._core.log import printable
from dbguard._monitoring.snapshot import Incident, Snapshot
from dbguard._monitoring.words import counted, duration

ROWS = 10
_BREAKER = {"closed": "ok", "half-open": "probing", "open": "tripped"}


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        made.add_column(column, overflow="fold", min_width=15 if column == "ID" else None)
    for row in rows:
        made.add_row(*(Text("-" if cell is None else printable(cell)) for cell in row))
    return made if made.row_count else Group()


def status(seen: Snapshot) -> RenderableType:
    return Group(*_heading(seen), Text(), *_tables(seen))


def incidents(found: Sequence[Incident]) -> RenderableType:
    rows = (
        (
            each.id,
            moment(each.at),
            "still going" if each.ended is None else duration(each.ended - each.at),
            ", then ".join(f"{c.diagnosis.kind} ({c.diagnosis.culprit})" for c in each.causes),
            ", ".join(f"{count} {tier}" for tier, count in each.refused.items()) or 0,
        )
        for each in found
    )
    columns = ("ID", "Began", "Lasted", "Causes", "Refused")
    return table("Incidents", columns, rows) if found else Text("There has been no incident.")


def _heading(seen: Snapshot) -> Iterator[Text]:
    found = seen.diagnosis
    style = {"served": "bold green", "partly": "bold yellow", "down": "bold red"}
    yield Text(printable(found.critical.sentence), style.get(found.critical.state, ""))
    yield Text(printable(found.sentence), "bold green" if found.kind == "calm" else "bold red")
    for title, text in (
        ("Statement", found.statement),
        ("Sent at", found.line),
        ("Connection taken at", found.taken_at),
        ("The guard", found.doing),
        ("What to do", found.advice),
    ):
        yield from [Text.assemble((f"{title}: ", "bold"), printable(text))] if text else ()
    yield from (Text(f"  {printable(remedy.command)}", "cyan") for remedy in found.remedies)
    redis = "on this host" if seen.cache.redis == "none" else f"with Redis {seen.cache.redis}"
    workers = f"{len(seen.workers)} of {counted(seen.workers_alive, 'worker')} {redis}"
    yield Text(printable(f"{seen.name}: mode {seen.mode}, {workers}"))
    for control in seen.controls:
        left = seen.lifts.get(control)
        lasting = f", for {duration(max(0, left - seen.at))} more" if left else ""
        yield Text(printable(f"In force: {control}{lasting}"), "yellow")
    for name, why in seen.cache.uncached.items():
        yield Text(printable(f"{name} is not cached when {why}"))


def _tables(seen: Snapshot) -> Iterator[RenderableType]:
    yield table(
        "Sessions that block others",
        ("Session", "Program", "State", "Open for", "Table", "Waiting", "Last statement"),
        (
            (
                b.session,
                b.application or b.user or None,
                b.state,
                None if b.age is None else duration(b.age),
                b.table,
                b.waiting,
                b.statement,
            )
            for engine in seen.engines
            for b in (engine.inside.blockers if engine.inside else ())
        ),
    )
    yield table(
        "Engines",
        ("Engine", "Breaker", "Held", "Waiting", "Pools", "max_connections"),
        (
            (e.name, _BREAKER[e.breaker], e.held, e.waiting, e.pool_size, e.max_connections)
            for e in seen.engines
        ),
    )
    observed = seen.mode == "observe"
    lanes = sorted(seen.lanes, key=lambda x: (-x.held - x.waiting, -x.refused - x.would_refuse))
    yield table(
        "Busiest routes and other work",
        (
            "Route or work",
            "Tier",
            "Breaker",
            "Held",
            "Waiting",
            "Limit",
            f"{'Would refuse' if observed else 'Refused'} since start",
        ),
        (
            (
                x.name,
                x.tier,
                _BREAKER[x.breaker],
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
        ("Route or work", "Age", "In SQL", "Taken at", "Running"),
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
        ("Total", "Calls", "Sent by", "At", "Statement"),
        (
            (duration(s.seconds), s.calls, ", ".join(s.lanes), s.line, s.fingerprint)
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
