"""The commands that talk to an app's status app."""

import contextlib
import http.client
import json
import re
import sys
import time
from argparse import Namespace
from typing import Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from pydantic_core import to_json
from rich.console import Console
from rich.live import Live
from rich.prompt import Confirm
from rich.text import Text

from dbguard._cli import display
from dbguard._cli.failure import Failure
from dbguard._cli.postmortem import markdown
from dbguard._core.log import printable
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Estimate, Incident, Snapshot

OVERLOADED, ONE_WORKER = 3, 4
"""Exit statuses, which `dbguard --help` explains."""
ANSWERS_WITHIN = 10.0
"""Seconds. The app may have to ask every worker, and then the database, before it can answer."""
WATCH_EVERY = 1.0
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Unanswered(Failure):
    """The app did not answer. That may be temporary, so `--watch` keeps trying."""


class Unknown(Unanswered):
    """A control was sent, and may have been carried out."""

    status = ONE_WORKER


def status(options: Namespace) -> int:
    console = Console(highlight=False)

    def shown(seen: Snapshot) -> Any:
        return dump(seen).decode() if options.json else display.status(seen)

    if not options.watch:
        seen = _snapshot(options)
        (print if options.json else console.print)(shown(seen))
        return 0 if seen.diagnosis.kind in ("calm", "off") else OVERLOADED
    in_place = console.is_terminal and not options.json
    with Live(console=console, screen=True) if in_place else contextlib.nullcontext() as live:
        while True:
            try:
                latest = shown(_snapshot(options))
            except Unanswered as failure:
                latest = json.dumps({"error": str(failure)}) if options.json else Text(str(failure))
            if live is not None:
                live.update(latest, refresh=True)
            elif options.json:
                print(latest, flush=True)
            else:
                console.print(latest)
            time.sleep(WATCH_EVERY)


def control(options: Namespace) -> int:
    if bool(options.target) == (options.caller is not None):
        raise Failure("give either a ROUTE or --caller ID")
    action = {
        "action": options.command if options.target else f"{options.command}-caller",
        "target": " ".join(options.target) or options.caller,
        "seconds": options.seconds,
    }
    reply = _ask(options, "controls", json.dumps(action))
    if "confirm" in reply:
        print(printable(reply.get("detail")), flush=True)
        if not (options.yes or (sys.stdin.isatty() and Confirm.ask("Go ahead?", default=False))):
            raise Failure("nothing was done. To go ahead without being asked, add --yes.")
        reply = _ask(options, "controls", json.dumps({**action, "confirm": reply["confirm"]}))
    print(printable(reply.get("detail")))
    return 0 if reply.get("fleet") else ONE_WORKER


def incidents(options: Namespace) -> int:
    try:
        found = TypeAdapter(list[Incident]).validate_python(_ask(options, "incidents")["incidents"])
    except (KeyError, ValueError):
        raise Failure("the answer has no incidents. Is --url that of the status app?") from None
    if options.id is None:
        shown = to_json(found).decode() if options.json else display.incidents(found)
        (print if options.json else Console(highlight=False).print)(shown)
        return 0
    wanted = options.id.strip().lower()
    if not (chosen := [each for each in found if wanted in (each.id, "latest")]):
        raise Failure(f"there is no incident {options.id!r}. `dbguard incidents` lists them.")
    print(to_json(chosen[0]).decode() if options.json else markdown(chosen[0]))
    return 0


def report(options: Namespace) -> int:
    if (found := load(Estimate, json.dumps(_ask(options, "report")))) is None:
        raise Failure("the answer is no report. Is --url that of the status app?")
    shown = dump(found).decode() if options.json else display.report(found)
    (print if options.json else Console(highlight=False).print)(shown)
    return 0


def _snapshot(options: Namespace) -> Snapshot:
    if (seen := load(Snapshot, json.dumps(_ask(options, "snapshot")))) is None:
        raise Failure("the answer is no snapshot. Is --url that of the status app?")
    return seen


def _ask(options: Namespace, path: str, body: str | None = None) -> dict[str, Any]:
    """Call the status app. No redirect or proxy is followed, so the token reaches nobody else."""
    url, token = options.url.strip(), options.token.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise Failure("--token must be printable ASCII without spaces, and not empty")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        connect = _CONNECTIONS[parts.scheme]
        connection = connect(parts.hostname or " ", parts.port, timeout=ANSWERS_WITHIN)
    except (KeyError, ValueError, http.client.InvalidURL):
        raise Failure("--url must look like http://127.0.0.1:8000/status") from None
    target = f"{parts.path.rstrip('/').removesuffix('/snapshot')}/{path}"
    sent, unknown = False, "so it is unknown whether that was done. `dbguard status` shows it"
    try:
        with contextlib.closing(connection):
            connection.connect()
            sent = body is not None
            headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
            connection.request("GET" if body is None else "POST", target, body, headers)
            response = connection.getresponse()
            text = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        where = f"{connection.host}:{connection.port}"
        if sent:
            raise Unknown(printable(f"no answer from {where}, {unknown}.")) from None
        raise Unanswered(printable(f"no answer from {where}: {error}")) from None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        reply: dict[str, Any] = dict(json.loads(text))
        if response.status == 200 or "confirm" in reply:
            return reply
        if response.status in (400, 401, 403):
            raise Failure(printable(reply["detail"]))
        if response.status == 504 and sent:
            raise Unknown(printable(reply["detail"]))
    if sent and response.status >= 500:
        raise Unknown(f"{target} answered {response.status}, {unknown}.")
    failure = Unanswered if response.status >= 500 else Failure
    raise failure(f"{target} answered {response.status}. Is --url that of the status app?")
