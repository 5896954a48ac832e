"""An incident as Markdown."""

import re
from collections.abc import Iterator

from dbguard._cli.display import by_tier, whereabouts
from dbguard._core.log import printable
from dbguard._monitoring.snapshot import Incident
from dbguard._monitoring.words import duration, moment


def markdown(incident: Incident) -> str:
    return "\n".join(_lines(incident))


def _lines(incident: Incident) -> Iterator[str]:
    at, ended = incident.at, incident.ended
    end = (
        "It has not ended."
        if ended is None
        else f"It ended at {moment(ended)}, after {duration(ended - at)}."
    )
    yield f"# Incident {_text(incident.id)}\n\nIt began at {moment(at)}. {end}\n\n## Causes"
    for cause in incident.causes:
        found = cause.diagnosis
        lasted = duration(cause.until - cause.at)
        yield f"\n### {found.kind}, from {moment(cause.at)}, for {lasted}\n"
        yield _text(found.sentence) + "\n"
        yield from (
            f"- {title}: {_code(code)}" for title, code in whereabouts(found).items() if code
        )
        if found.doing:
            yield f"- The guard: {_text(found.doing)}"
        if len(incident.causes) > 1:
            yield f"- Refused: {_text(by_tier(cause.refused))}. Late: {_text(by_tier(cause.late))}."
    yield "\n## Requests that were harmed\n"
    yield "| Tier | Got an error, a fallback or a stale copy | Were late |\n|---|---|---|"
    for tier in ("critical", "normal", "protected", "background"):
        yield f"| {tier} | {incident.refused.get(tier, 0)} | {incident.late.get(tier, 0)} |"
    yield "\n## Controls\n"
    yield from [f"- {moment(e.at)}: {_text(e.text)}" for e in incident.controls] or ["None."]
    yield "\n## Costliest statements\n"
    yield from [
        f"- {_code(each.fingerprint)}, of {_text(', '.join(each.lanes))}"
        + (f" at {_code(each.line)}" if each.line else "")
        + f", took up to {duration(each.slowest)}."
        for each in incident.statements
    ] or ["None."]
    yield "\n## Longest holds\n"
    yield from [
        f"- {_text(each.lane)} held a connection for {duration(each.age)}, "
        f"{each.sql_share:.0%} of that in SQL, taken at {_code(each.taken_at or 'no known line')}."
        for each in incident.holders
    ] or ["None."]


def _text(text: str) -> str:
    """Escape markup and links, since a caller's or a program's name comes from outside."""
    return re.sub(r"[\\`*_\[\]<>|&~#!]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {printable(text)} {fence}" if "`" in text else f"`{printable(text)}`"
