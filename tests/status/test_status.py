"""The status app, and the commands and the browser that talk to it."""

import asyncio
import contextlib
import json
import signal
import socket
import sys

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from dbguard import Public
from dbguard._cli import main
from tests.conftest import need
from tests.ports import free_port
from tests.servers import Chromium, find
from tests.support import until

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
        async with asyncio.TaskGroup() as requests:
            while not stop.is_set():
                requests.create_task(shop.get(f"/{MARKUP}"))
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


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ("{", 400, "Invalid JSON"),
        ('{"action": "drop", "target": "x"}', 400, "action: Input should be"),
        ('{"action": "pause", "target": " "}', 400, "target: "),
        ('{"action": "pause", "target": "x"}', 400, "there is tidy"),
        (" " * 5000, 413, "4096 bytes"),
    ],
    ids=range(5),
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
        assert (status, output.startswith(f"GET /{MARKUP} holds connections idle")) == (3, True)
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

    async def test_failures(self, run, address):
        for arguments, message in [
            (("status", "--token", "wrong"), "token is missing or wrong"),
            (("status", "--url", address), "Is --url that of the status app?"),
            (("status", "--url", f"127.0.0.1:{free_port()}"), "no answer from"),
            (("status", "--url", "ftp://127.0.0.1"), "must look like"),
            (("degrade", "/fed"), "the nearest is 'GET /feed'"),
        ]:
            status, output = await run(*arguments)
            assert (status, message in output) == (1, True), output


async def test_routes(shop, monkeypatch, capsys):
    shop.app.post(f"/{MARKUP}")(shop.guard.critical()(lambda: None))
    monkeypatch.setitem(globals(), "APP", shop.app)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["routes", "tests.status.test_status:APP"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    policy = "cache 60 s, stale 86400 s, tag feed, fallback, wait 0.1 s, deadline 30 s"
    assert {f"GET /feed protected {policy}", f"POST /{MARKUP} critical"} <= set(lines)
    shop.guard._components.rules.watchers.clear()
    shop.guard.critical("/missing")
    for name, message in [
        (":APP", "matches no route"),
        (":sys", "no GuardMiddleware"),
        (":no", "cannot load"),
    ]:
        assert main(["routes", f"tests.status.test_status{name}"]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.server
@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_in_a_browser(address, overloaded, shop, scheme):
    need(Chromium)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=find("chromium"), args=[only_loopback]
        )
        page, problems = await browser.new_page(color_scheme=scheme), []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        await page.goto(f"{address}/status")
        for token, where, text in [
            ("wrong", "#problem", "missing or wrong"),
            (TOKEN, "#kind", "Calm"),
        ]:
            await page.fill("#token", token)
            await page.press("#token", "Enter")
            await expect(page.locator(where)).to_contain_text(text)
        async with overloaded():
            await expect(page.locator("#sentence")).to_contain_text(f"GET /{MARKUP} holds")
            await expect(page.locator("#statements")).to_contain_text(MARKUP)
            await expect(page.locator("#legend")).to_contain_text(MARKUP)
            await page.click("#remedy button")
            await expect(page.locator("#result")).to_contain_text("Every worker on this host")
        assert shop.guard.snapshot().controls == [f"degrade GET /{MARKUP}"]
        await page.click("#controls button")
        await until(lambda: not shop.guard.snapshot().controls)
        background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(background[4:].partition(",")[0]) < 128) == (scheme == "dark")
        assert (await page.locator("img").count(), problems) == (0, [])
        await browser.close()
