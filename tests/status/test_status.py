"""The status app, and the commands that talk to it."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import sys

import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from dbguard import Public
from dbguard._cli import main
from tests.ports import free_port
from tests.support import client, until

TOKEN = "letmein"
SIGNED = {"authorization": f"Bearer {TOKEN}"}
MARKUP = "<img src=x onerror=alert()>[bold]"


@pytest.fixture(autouse=True)
def mounted(shop, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    shop.app.mount("/status", shop.guard.status_app(token=TOKEN))
    shop.app.get("/feed")(shop.guard.protect(cache=Public(60, tags="feed"), fallback=0)(shop.query))
    shop.guard.job("tidy")(lambda: None)


@pytest.fixture
async def address(shop):
    server = uvicorn.Server(uvicorn.Config(shop.app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        await serving


@pytest.fixture
async def overloaded(shop):
    """By a route whose name and statement are full of markup."""
    stop = asyncio.Event()

    @shop.app.get(f"/{MARKUP}")
    async def greedy():
        async with shop.engine.connect() as connection:
            await connection.exec_driver_sql(f"SELECT 1 AS `{MARKUP}\x1b[2J`")
            await stop.wait()

    async def crowd():
        # Unless dbguard enforces, the pool's own error ends a request that has waited too long.
        http = client(shop.app, raise_app_exceptions=False)
        async with http, asyncio.TaskGroup() as requests:
            while not stop.is_set():
                requests.create_task(http.get(f"/{MARKUP}"))
                await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def overloaded():
        task = asyncio.create_task(crowd())
        try:
            await until(lambda: shop.guard.snapshot().diagnosis.kind == "idle")
            yield
        finally:
            stop.set()
            await task

    return overloaded


@pytest.mark.parametrize("token", ["", " \n", "two words", "é", None])
async def test_a_token_that_cannot_protect_is_an_error(shop, token):
    with pytest.raises((ValueError, TypeError), match="token must be"):
        shop.guard.status_app(token=token)


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer wrong", f"Basic {TOKEN}", TOKEN, "Bearer é"]
)
async def test_data_and_actions_need_the_token(shop, header):
    headers = {"authorization": header.encode("latin-1")}
    action = {"action": "mode", "target": "off"}
    reading = await shop.get(f"/status/snapshot?token={TOKEN}", headers=headers)
    acting = await shop.post("/status/controls", json=action, headers=headers)
    assert (reading.status_code, acting.status_code) == (401, 401)
    assert (reading.headers["www-authenticate"], shop.guard.snapshot().mode) == (
        "Bearer",
        "enforce",
    )


async def test_the_view_token_can_only_look(shop):
    for view_token in (f" {TOKEN}", "two words"):
        with pytest.raises(ValueError, match="view_token must"):
            shop.guard.status_app(token=TOKEN, view_token=view_token)
    headers, action = {"authorization": "Bearer look"}, {"action": "mode", "target": "off"}
    async with client(shop.guard.status_app(token=TOKEN, view_token="look")) as http:
        answers = [
            await http.get(x, headers=headers) for x in ("/snapshot", "/incidents", "/report")
        ]
        answers.append(await http.post("/controls", json=action, headers=headers))
    assert [answer.status_code for answer in answers] == [200, 200, 200, 403]
    assert shop.guard.snapshot().mode == "enforce"


async def test_the_page_holds_no_data_and_loads_nothing(shop):
    page = await shop.get("/status/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert not any(text in page.text for text in (TOKEN, "/feed", "src=", "https:"))


async def test_it_answers_with_no_connection_and_every_route_degraded(shop):
    await shop.post("/status/controls", json={"action": "degrade", "target": "*"}, headers=SIGNED)
    async with shop.exhausted():
        response = await shop.get(
            "/status/snapshot/", headers={"authorization": f" bearer  {TOKEN}"}
        )
    assert (response.json()["controls"], response.headers["cache-control"]) == (
        ["degrade *"],
        "no-store",
    )


async def test_it_is_reached_behind_a_mount_at_the_root(shop):
    shop.app.mount("/", PlainTextResponse("front end"))
    shop.app.mount("/ops/db", shop.guard.status_app(token=TOKEN))
    assert (await shop.get("/ops/db/snapshot", headers=SIGNED)).json()["mode"] == "enforce"
    assert "<title>dbguard" in (await shop.get("/ops/db", follow_redirects=True)).text
    assert (await shop.get("/ops/other")).text == "front end"


async def test_without_the_middleware_only_lanes_can_be_degraded(new_guard, sync_engine):
    guard = new_guard(engine := sync_engine(), name="lanes")
    with guard.lane("GET /r/<int:i>"):
        engine.connect().close()
    async with client(guard.status_app(token=TOKEN)) as http:
        answers = [
            await http.post("/controls", json={"action": action, "target": target}, headers=SIGNED)
            for action, target in [
                ("degrade", "GET /r/*"),
                ("degrade", "get /r/<int:i>"),
                ("restore", "GET /r/<int:i>"),
            ]
        ]
    assert [answer.status_code for answer in answers] == [400, 200, 200]
    assert "those in use are: GET /r/<int:i>" in answers[0].text


async def test_a_caller_who_is_shut_out_can_still_lift_that(shop):
    shop.guard.controls.degrade(caller="127.0.0.1")
    assert (await shop.get("/feed")).json() == 0
    token = shop.guard._components.flags.name_of(SIGNED["authorization"], secret=True)
    shop.guard.controls.degrade(caller=token)
    assert (await shop.get("/status/snapshot", headers=SIGNED)).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ("{", 400, "Invalid JSON"),
        ('{"action": "drop", "target": "x"}', 400, "action: Input should be"),
        ('{"action": "pause", "target": " "}', 400, "target: "),
        ('{"action": "pause", "target": "x"}', 400, "there is tidy"),
        ('{"action": "resume", "target": "tidy", "seconds": 5}', 400, "takes no duration"),
        ('{"action": "pause", "target": "tidy", "seconds": -1}', 400, "seconds: "),
        (" " * 5000, 413, "4096 bytes"),
    ],
    ids=range(7),
)
async def test_bad_actions(shop, body, status, detail):
    response = await shop.post("/status/controls", content=body, headers=SIGNED)
    assert (response.status_code, detail in response.json()["detail"]) == (status, True)


@pytest.mark.server
class TestCommands:
    @pytest.fixture
    def run(self, address, monkeypatch, capsys):
        monkeypatch.setenv("DBGUARD_URL", f" {address}/status/")
        monkeypatch.setenv("DBGUARD_TOKEN", TOKEN)
        monkeypatch.setenv("COLUMNS", "250")

        async def run(*arguments):
            return await asyncio.to_thread(main, arguments), "".join(capsys.readouterr())

        return run

    async def test_status(self, run, overloaded):
        assert (await run("status"))[0] == 0
        async with overloaded():
            status, output = await run("status")
            assert json.loads((await run("status", "--json"))[1])["diagnosis"]["kind"] == "idle"
        assert (status, f"\nGET /{MARKUP} holds connections idle" in output) == (3, True)
        assert f"AS `{MARKUP}\ufffd[2J`" in output

    async def test_watch_goes_on_until_it_is_interrupted(self, run, monkeypatch):
        def sleep(seconds, sleeps=[]):  # noqa: B006
            sleeps.append(seconds)
            if len(sleeps) == 3:
                raise KeyboardInterrupt

        monkeypatch.setattr("dbguard._cli.remote.time", type("Time", (), {"sleep": sleep}))
        status, output = await run("status", "--watch", "--json")
        assert (status, [json.loads(line)["mode"] for line in output.splitlines()]) == (
            130,
            ["enforce"] * 3,
        )

    async def test_controls_say_that_they_reach_one_host(self, run, shop):
        await shop.get("/feed")
        for command in ("degrade GET /feed", "pause tidy", "invalidate feed"):
            status, output = await run(*command.split())
            assert (status, "Every worker on this host" in output) == (0, True)
        assert (await shop.get("/feed")).json() == 0
        await run("mode", "OBSERVE")
        assert (await run("status"))[1].count("In force: ") == 3
        for command in ("restore GET /feed", "resume tidy", "mode default"):
            await run(*command.split())
        assert shop.guard.snapshot().controls == []

    async def test_each_control_says_what_it_did(self, run, shop):
        await shop.get("/feed")
        for command, said in [
            ("invalidate nothing", "No entry in the worker that answered had that tag"),
            ("invalidate feed", "are removed"),
            ("restore /feed", "was not degraded"),
            ("resume tidy", "was not paused"),
            ("degrade /fe* --for 1H30min", "/fe* is degraded for 90 min. It covers GET /feed."),
            ("status", "In force: degrade /fe*, for 90 min more"),
            ("degrade /fe*", "was degraded already"),
            ("mode observe --for 90s", "was enforce, and is now observe for 90 s"),
            ("degrade --caller Acme", "check its spelling. That has no effect while the mode"),
            ("restore --caller acme", "is no longer degraded"),
        ]:
            status, output = await run(*command.split())
            assert (status in (0, 3), said in output) == (True, True), output

    @pytest.mark.parametrize("pattern", ["*", "post /orders/", "/ord*"])
    async def test_degrading_a_critical_route_needs_a_yes(self, run, shop, pattern):
        shop.app.post("/orders")(shop.guard.critical()(lambda: None))
        await shop.post("/orders")
        status, output = await run("degrade", pattern)
        assert (status, "POST /orders is critical" in output) == (1, True)
        assert (await shop.post("/orders")).status_code == 200
        assert (await run("degrade", pattern, "--yes"))[0] == 0
        assert (await shop.post("/orders")).status_code == 503
        status, output = await run("status")
        assert (status, output.startswith("An operator has degraded POST /orders")) == (3, True)

    async def test_so_do_a_lane_inside_critical_work_and_an_address(self, run, shop):
        @shop.app.post("/orders")
        @shop.guard.critical()
        async def order():
            async with shop.guard.lane("pricing"):
                await shop.query()

        await shop.post("/orders")
        for arguments, warning in [(["pricing"], "is critical"), (["--caller", "::1"], "proxy")]:
            status, output = await run("degrade", *arguments)
            assert (status, warning in output, shop.guard.snapshot().controls) == (1, True, [])

    async def test_a_control_that_gets_no_answer_has_an_unknown_outcome(self, run, monkeypatch):
        monkeypatch.setattr("dbguard._cli.remote.ANSWERS_WITHIN", 0.1)
        with socket.create_server(("127.0.0.1", 0)) as deaf:
            status, output = await run(
                "pause", "tidy", "--url", f"127.0.0.1:{deaf.getsockname()[1]}"
            )
        assert (status, "unknown whether that was done" in output) == (4, True)

    async def test_incidents(self, run, overloaded, shop, monkeypatch):
        assert await run("incidents") == (0, "There has been no incident.\n")
        async with overloaded():
            await until(lambda: [each for each in shop.guard.snapshot().incidents if each.holders])
        (incident,) = json.loads((await run("incidents", "--json"))[1])
        monkeypatch.setenv("COLUMNS", "60")  # Cells are folded, and no column is cut off.
        assert {incident["id"], "Late"} <= set((await run("incidents"))[1].split())
        status, output = await run("incidents", incident["id"])
        assert (status, output.startswith(f"# Incident {incident['id']}\n")) == (0, True)
        prose = re.sub(r"(`+).*?\1(?!`)", "", output)
        assert (prose.count("<") == prose.count("\\<") > 0, "\x1b" in output) == (True, False)
        assert (await run("incidents", "1999"))[0] == 1

    async def test_report(self, run, overloaded, shop):
        assert "No incident has been recorded in observe" in (await run("report"))[1]
        async with overloaded():
            shop.get = client(shop.app, raise_app_exceptions=False).get
            shop.guard.controls.set_mode("observe")
            while not json.loads((await run("report", "--json"))[1])["changes"]:
                await shop.get("/feed"), await asyncio.sleep(0.1)
        status, output = await run("report")
        assert (status, f"GET /{MARKUP}" in output, "are estimates" in output) == (0, True, True)

    async def test_failures(self, run, address):
        for arguments, message in [
            (("status", "--token", "wrong"), "token is missing or wrong"),
            (("status", "--url", address), "Is --url that of the status app?"),
            (("status", "--url", f"127.0.0.1:{free_port()}"), "no answer from"),
            (("status", "--url", "ftp://127.0.0.1"), "must look like"),
            (("degrade",), "either a ROUTE or --caller"),
            (("cancel", "1"), "Only a session that blocks others"),
            (("degrade", "/fed"), "the nearest is 'GET /feed'"),
        ]:
            status, output = await run(*arguments)
            assert (status, message in output) == (1, True), output


async def test_routes(shop, monkeypatch, capsys):
    shop.app.post(f"/{MARKUP}")(shop.guard.critical()(lambda: None))
    shop.app.get("/undeclared")(lambda: None)
    shop.app.get("/patient")(shop.guard.protect()(lambda: None))
    shop.app.get("/hasty")(shop.guard.protect(wait=2)(lambda: None))
    monkeypatch.setitem(globals(), "APP", shop.app)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["routes", "tests.status.test_status:APP"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    policy = "cache 60 s, stale 86400 s, tag feed, fallback, wait 0.1 s, deadline 30 s"
    assert {f"GET /feed protected {policy}", f"POST /{MARKUP} critical"} <= set(lines)
    assert {
        "GET /undeclared normal",
        "GET /patient protected deadline 30 s",
        "GET /hasty protected wait 2 s, deadline 30 s",
    } <= set(lines)
    shop.guard._components.rules.watchers.clear()
    shop.guard.critical("/missing")
    for name, message in [
        (":APP", "matches no route"),
        (":sys", "no GuardMiddleware"),
        (":no", "cannot load"),
    ]:
        assert main(["routes", f"tests.status.test_status{name}"]) == 1
        assert message in capsys.readouterr().err
