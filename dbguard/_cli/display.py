"""What the commands print."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dbguard._core.log import printable
from dbguard._monitoring.snapshot import Diagnosis, Estimate, Incident, Snapshot
from dbguard._monitoring.words import counted, duration, moment

ROWS = 10
"""The most rows of a table in `status`, which is meant to be taken in at a glance."""
_BREAKER = {"closed": "ok", "half-open": "probing", "open": "tripped"}


def table(title: str, rows: Iterable[Mapping[str, object]]) -> RenderableType:
    """Each row maps the columns' titles to its cells. A table without rows prints nothing."""
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        if not made.columns:
            for column in row:
                made.add_column(column, overflow="fold", no_wrap=column == "ID")
        made.add_row(*(Text("-" if cell is None else printable(cell)) for cell in row.values()))
    return made if made.row_count else Group()


def status(seen: Snapshot) -> RenderableType:
    return Group(*_heading(seen), Text(), *_tables(seen))


def incidents(found: Sequence[Incident]) -> RenderableType:
    rows = (
        {
            "ID": x.id,
            "Began": moment(x.at),
            "Lasted": "not over yet" if x.ended is None else duration(x.ended - x.at),
            "Causes": ", then ".join(
                f"{cause.diagnosis.kind} ({cause.diagnosis.culprit})" for cause in x.causes
            ),
            "Refused": by_tier(x.refused),
            "Late": by_tier(x.late),
        }
        for x in found
    )
    return table("Incidents", rows) if found else Text("There has been no incident.")


def report(found: Estimate) -> RenderableType:
    rows = (
        {
            "Route or work": change.route,
            "Caller": change.caller,
            "Held back": change.held_back,
            "Refused": change.refused,
            "Cancelled": change.cancelled,
            "Innocent and late": change.late,
        }
        for change in found.changes
    )
    return Group(Text(printable(found.sentence)), table("", rows))


def by_tier(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {tier}" for tier, count in counts.items()) or "none"


def whereabouts(found: Diagnosis) -> dict[str, str | None]:
    statement = "Waiting statement" if found.kind == "lock" else "Statement"
    return {
        statement: found.statement,
        "Sent at": found.line,
        "Connection taken at": found.taken_at,
    }


def _heading(seen: Snapshot) -> Iterator[Text]:
    found = seen.diagnosis
    style = {"served": "bold green", "partly": "bold yellow", "down": "bold red"}
    yield Text(printable(found.critical.sentence), style.get(found.critical.state, ""))
    tones = {"calm": "bold green", "off": "bold", "degraded": "bold yellow"}
    tone = "bold yellow" if found.contained else tones.get(found.kind, "bold red")
    yield Text(printable(found.sentence), tone)
    details = {**whereabouts(found), "The guard": found.doing, "What to do": found.advice}
    for title, text in details.items():
        if text:
            yield Text.assemble((f"{title}: ", "bold"), printable(text))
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
    blockers = (
        {
            "Session": blocker.session,
            "Program": blocker.application or blocker.user or None,
            "State": blocker.state,
            "Open for": _duration(blocker.age),
            "Table": blocker.table,
            "Waiting": blocker.waiting,
            "Last statement": blocker.statement,
        }
        for engine in seen.engines
        for blocker in (engine.inside.blockers if engine.inside else ())
    )
    yield table("Sessions that block others", blockers)
    engines = (
        {
            "Engine": engine.name,
            "Breaker": _BREAKER[engine.breaker],
            "Held": engine.held,
            "Waiting": engine.waiting,
            "Pools": engine.pool_size,
            "max_connections": engine.max_connections,
        }
        for engine in seen.engines
    )
    yield table("Engines", engines)
    observed = seen.mode == "observe"
    refused = "Would refuse since start" if observed else "Refused since start"
    busiest = sorted(seen.lanes, key=lambda x: (-x.held - x.waiting, -x.refused - x.would_refuse))
    lanes = (
        {
            "Route or work": lane.name,
            "Tier": lane.tier,
            "Breaker": _BREAKER[lane.breaker],
            "Held": lane.held,
            "Waiting": lane.waiting,
            "Limit": lane.limit,
            refused: lane.would_refuse if observed else lane.refused,
        }
        for lane in busiest[:ROWS]
    )
    yield table("Busiest routes and other work", lanes)
    holders = (
        {
            "Route or work": holder.lane,
            "Age": duration(holder.age),
            "In SQL": f"{holder.sql_share:.0%}",
            "Taken at": holder.taken_at,
            "Running": "leaked" if holder.leaked else holder.statement,
        }
        for holder in seen.holders[:ROWS]
    )
    yield table("Oldest holders", holders)
    statements = (
        {
            "Total": duration(statement.seconds),
            "Calls": statement.calls,
            "Sent by": ", ".join(statement.lanes),
            "At": statement.line,
            "Statement": statement.fingerprint,
        }
        for statement in seen.statements[:ROWS]
    )
    yield table("Costliest statements", statements)
    jobs = (
        {
            "Job": f"{job.name} (paused)" if job.paused else job.name,
            "Every": _duration(job.every),
            "Running for": _duration(job.running_for),
            "Last success": _duration(job.success_age),
            "Failed": job.counts.get("failed", 0),
            "Skipped": job.counts.get("skipped", 0),
        }
        for job in seen.jobs
    )
    yield table("Jobs", jobs)


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else duration(seconds)
