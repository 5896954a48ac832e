"""The status page in a browser, on a fleet of two workers."""

import contextlib
import os
import re
import signal
from dataclasses import replace

import pytest
from playwright.async_api import async_playwright, expect

from tests.conftest import need
from tests.servers import Chromium, PostgreSQL, find
from tests.troubled_app import TOKEN, VIEW_TOKEN, create_tables
from tests.troubles import INNOCENT, SIGNED, TENANT, TROUBLES, Fleet

pytestmark = pytest.mark.server
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 667}
LIGHT = [replace(stream, rate=stream.rate / 4) for stream in INNOCENT]


@pytest.fixture(scope="module")
def database():
    need(PostgreSQL)
    with PostgreSQL() as server:
        create_tables(server)
        yield server


@contextlib.asynccontextmanager
async def browser_page(**options):
    need(Chromium)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=find("chromium"), args=[only_loopback]
        )
        page, problems = await browser.new_page(**options), []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        yield page
        assert (await page.locator("img").count(), problems) == (0, [])
        await browser.close()


async def refreshed(page):
    for _ in range(3):
        async with page.expect_response(re.compile("snapshot")):
            pass


async def test_the_first_screen_answers_and_a_caller_is_shut_out(database, redis_server):
    with Fleet(database, "asyncpg", 2, redis_server.url(), TROUBLES["heavy-tenant"]) as fleet:
        async with browser_page(viewport=LAPTOP) as page, fleet.in_trouble(90, LIGHT):
            await page.goto(f"{fleet.addresses[0]}/status/#token={TOKEN}")
            await expect(page.locator("#sentence")).to_contain_text(f"Caller {TENANT} holds")
            await expect(page.locator("#critical")).to_contain_text("are being served")
            await expect(page.locator("#summary")).to_contain_text("2 of 2 workers")
            for size in (PHONE, LAPTOP):
                await page.set_viewport_size(size)
                for part in (page.locator("#critical"), page.locator("#details dd").first):
                    await expect(part).to_be_in_viewport(ratio=1)
                await refreshed(page)
                assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            await expect(page.locator("#details dd").first).to_contain_text("troubled_app.py:")

            await page.focus("#remedy button")
            await refreshed(page)
            await expect(page.locator("#remedy button")).to_be_focused()
            await page.locator("#sentence").select_text()
            selected = await page.evaluate("`${getSelection()}`")
            await refreshed(page)
            assert await page.evaluate("`${getSelection()}`") == selected != ""

            await expect(page.locator("#details")).to_contain_text("Nothing needs doing")
            await expect(page).to_have_title("One heavy caller, contained · dbguard")
            await page.click("#remedy button")
            await expect(page.locator("#result")).to_contain_text("on every route for 15 min")
            await expect(page.locator("#incidents")).to_contain_text("In force: degrade --caller")
            asked = []
            page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
            await refreshed(page)
            assert asked.count("snapshot") > asked.count("incidents")
            await page.mouse.move(0, 0)
            await page.click("#controls button")
            await expect(page.locator("#controls li")).to_have_count(0)


async def test_a_lock_is_ended_and_a_critical_route_is_not_degraded_at_one_click(database):
    with Fleet(database, "psycopg", 2, None, TROUBLES["lock-queue"]) as fleet:
        async with browser_page(color_scheme="dark") as page, fleet.in_trouble(90, LIGHT):
            await page.goto(f"{fleet.addresses[1]}/status#token={TOKEN}")
            await expect(page.locator("#summary")).to_contain_text("2 of 2 workers on this host")
            await page.fill("#target", "*")
            await page.press("#target", "Enter")
            await expect(page.locator("#warning")).to_contain_text("POST /orders are critical")
            await page.keyboard.press("Enter")
            await expect(page.locator("#result")).to_have_text("Nothing was done.")

            await expect(page.locator("#blockers")).to_contain_text("idle in transaction")
            await page.click("#remedy button:has-text('End session')")
            await expect(page.locator("#warning")).to_contain_text("will be rolled back")
            await page.click("#yes")
            await expect(page.locator("#result")).to_contain_text("was ended")
            await expect(page.locator("#incidents")).to_contain_text("was ended")
            await expect(page.locator("main button:has-text('End')")).to_have_count(0)
            background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert int(background[4:].partition(",")[0]) < 128


async def test_a_button_that_comes_under_the_pointer_takes_no_click(database):
    with Fleet(database, "asyncpg", 1) as fleet:
        async with browser_page(viewport=LAPTOP) as page:
            address = f"{fleet.addresses[0]}/status"

            async def control(action, target, seconds=None):
                body = {"action": action, "target": target, "seconds": seconds}
                await page.request.post(f"{address}/controls", data=body, headers=SIGNED)

            await control("degrade", "GET /lists/1")
            await page.goto(f"{address}/#token={TOKEN}")
            await page.hover("#remedy button")
            await control("degrade", "GET /lists/0"), await control("restore", "GET /lists/1")
            await expect(page.locator("#remedy button")).to_have_text("Restore GET /lists/0")
            await page.mouse.down(), await page.mouse.up()
            await expect(page.locator("#result")).to_contain_text("nothing was done")
            await expect(page.locator("#controls li")).to_have_count(1)
            await page.click("#remedy button")
            await expect(page.locator("#result")).to_contain_text("no longer degraded")

            await refreshed(page)
            await control("mode", "observe", 3)  # The message above is about other controls.
            await expect(page.locator("#result")).to_be_empty(timeout=10_000)
            await expect(page.locator("#would")).to_contain_text("No incident has been recorded")
            await control("mode", "off")
            await expect(page.locator("#sentence")).to_contain_text("measures nothing")

            await page.goto(f"{address}/#token={VIEW_TOKEN}")
            await expect(page.locator("#only-view")).to_be_visible()
            await expect(page.locator("main button:visible")).to_have_count(0)


async def test_tokens_and_an_app_that_stops_answering(database):
    with Fleet(database, "asyncpg", 1) as fleet:
        async with browser_page(viewport=PHONE) as page:
            address = f"{fleet.addresses[0]}/status/"
            await page.goto(f"{address}#token=%E0%A4%A")
            await expect(page.locator("#problem")).to_contain_text("missing or wrong")
            await expect(page.locator("#login")).to_contain_text("guard.status_app(token=")
            await page.goto(f"{address}#token={TOKEN}")
            await expect(page).to_have_title("Calm · dbguard")
            assert TOKEN not in page.url

            worker = int((await page.evaluate("latest.workers[0]")).rpartition(":")[2])
            os.kill(worker, signal.SIGSTOP)
            try:
                await page.select_option("#action", "pause")
                await page.fill("#target", "rebuild")
                await page.press("#target", "Enter")
                await expect(page).to_have_title("No answer · dbguard")
                await page.evaluate("scrollTo(0, document.body.scrollHeight)")
                await expect(page.locator("#problem")).to_be_in_viewport()
                await expect(page.locator("#problem")).to_contain_text(re.compile(r"is \d+ s old"))
                await expect(page.locator("#result")).to_contain_text("unknown whether")
            finally:
                os.kill(worker, signal.SIGCONT)
            await expect(page.locator("#problem")).to_be_hidden()
