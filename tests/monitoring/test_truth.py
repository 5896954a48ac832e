"""Each sentence is true now, in every mode, and an incident tells each cause with its own harm."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated

import pytest
import sqlalchemy as sa
from anyio import to_thread
from fastapi import Depends, Request

from dbguard import testing
from tests.monitoring.test_diagnosis import HEAVY, INNOCENT, play, site
from tests.support import ONE, Shop, client, lifespan, until

__all__ = ["site"]
SIGNED = {"authorization": "Bearer letmein"}
STORED = Path(__file__).parents[1] / "stored/0.4.0"


async def ask(guard, path, **action):
    async with client(guard.status_app(token="letmein")) as http:
        method = "POST" if action else "GET"
        return (await http.request(method, path, json=action or None, headers=SIGNED)).json()


@pytest.mark.parametrize("guard_options", [{"mode": "off"}])
async def test_off_says_that_it_measures_nothing_and_raises_no_alert(site):
    found = site.guard.snapshot().diagnosis
    assert (found.kind, "measures nothing" in found.sentence) == ("off", True)
    labels = {"guard": "default", "kind": "off"}
    assert site.registry.get_sample_value("dbguard_diagnosis", labels) is None


async def test_a_contained_caller_needs_nothing_done(site):
    found = (await play(site, 6, INNOCENT, (12, "/search", HEAVY)))[-1].diagnosis
    assert (found.kind, found.contained) == ("caller", True)
    assert found.advice.startswith("Nothing needs doing")


@pytest.mark.parametrize("guard_options", [{"mode": "observe"}])
async def test_observe_names_the_caller_and_reports_what_enforce_would_change(site):
    assert (await ask(site.guard, "/report"))["changes"] == []
    site.get = client(site.app, raise_app_exceptions=False).get
    found = (await play(site, 6, INNOCENT, (12, "/search", HEAVY)))[-1].diagnosis
    assert (found.kind, found.contained, "only observes" in found.doing) == ("caller", False, True)
    assert [each.command for each in found.remedies] == ["dbguard mode enforce"]
    report = await ask(site.guard, "/report")
    rows = {row["caller"]: row for row in report["changes"]}
    assert rows[found.culprit]["held_back"] > 20 > rows[found.culprit]["late"]
    assert rows[None]["late"] > 10 > rows[None]["held_back"] + rows[None]["refused"]
    assert "are estimates" in report["sentence"]


@pytest.mark.real_time
async def test_observe_sees_an_outage_in_which_requests_wait_for_threads(
    sync_engine, new_guard, registry
):
    engine = sync_engine(4, pool_timeout=3, connect_args={"check_same_thread": False})
    shop = Shop(engine, new_guard(engine, mode="observe"), registry)
    shop.get, over = client(shop.app, raise_app_exceptions=False).get, False

    def connected():
        with engine.connect() as connection:
            yield connection

    def work(request: Request, connection: Annotated[sa.Connection, Depends(connected)]):
        connection.execute(ONE)
        time.sleep(0 if over else float(request.headers.get("x-cost", 0)))

    shop.app.get("/search")(work), shop.app.get("/orders")(shop.guard.critical()(work))
    await play(shop, 0.5, INNOCENT)
    streams = (20, "/search", {}), (10, "/orders", {}), (20, "/search", HEAVY)
    playing = asyncio.create_task(play(shop, 2.8, *streams))
    await asyncio.sleep(2.7)
    seen, over = shop.guard.snapshot(), True
    to_thread.current_default_thread_limiter().total_tokens = 500  # That ends the outage.
    await playing
    assert (seen.diagnosis.kind, seen.engines[0].held) == ("caller", 4)
    assert seen.diagnosis.critical.late > 0
    assert seen.engines[0].waiting > 40  # Starlette has only 40 threads in which to wait.


async def test_a_caller_who_is_shut_out_is_not_said_to_be_the_route(site):
    await site.get("/search")
    site.guard.controls.degrade(caller="127.0.0.1")
    assert (await site.get("/search")).status_code == 503
    seen = site.guard.snapshot()
    assert seen.diagnosis.sentence.endswith("an operator has shut out caller 127.0.0.1.")
    assert [lane.refused for lane in seen.lanes if lane.name == "GET /search"] == [1]


async def test_lifting_a_narrow_pattern_under_a_wider_one(site):
    await site.get("/search")
    site.guard.controls.degrade("/sea*"), site.guard.controls.degrade("GET /search")
    said = await ask(site.guard, "/controls", action="restore", target="GET /search")
    assert "another still degrades GET /search" in said["detail"]


async def test_an_overrunning_job_is_one_steady_verdict(site):
    @site.guard.job("warm", every=1.5)
    async def warm():
        await asyncio.sleep(6)

    async with lifespan(site.app):
        site.guard.controls.degrade("/other")
        seen = await play(site, 25, (2, "/other", {}))
    assert {(s.diagnosis.kind, s.diagnosis.culprit) for s in seen[50:]} == {("job", "job warm")}


@pytest.mark.server
@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_lock_and_then_an_outage_each_have_their_own_harm(open_shop, server, driver):
    server.execute("CREATE TABLE truth (n int)")
    shop, other = open_shop(server.url(driver)), sa.create_engine(server.url())
    http = client(shop.app, raise_app_exceptions=False)
    shop.app.get("/page")(shop.query)

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order():
        async with shop.engine.begin() as connection:
            await connection.exec_driver_sql("INSERT INTO truth VALUES (1)")

    def causes():
        return [cause for each in shop.guard.snapshot().incidents for cause in each.causes]

    await http.post("/orders"), await http.get("/page")
    with other.connect() as reader:
        reader.exec_driver_sql("SELECT n FROM truth")
        change = "ALTER TABLE truth ADD COLUMN m int"
        altering = asyncio.create_task(asyncio.to_thread(server.execute, change))
        await until(lambda: server.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        orders = asyncio.gather(*(http.post("/orders") for _ in range(3)))
        await until(lambda: causes() and causes()[0].until - causes()[0].at > 1.2)
        found = shop.guard.snapshot().diagnosis
    other.dispose()
    await altering, await orders
    assert (found.kind, found.critical.late, found.statement[:6]) == ("lock", 3, "INSERT")
    assert f"waits for it with {change}, and the rest wait behind that" in found.sentence
    await until(lambda: not shop.guard.snapshot().diagnosis.remedies)
    server.kill()
    try:
        while causes()[-1].diagnosis.kind != "unreachable" or not causes()[-1].refused:
            await http.get("/page"), await asyncio.sleep(0.05)
    finally:
        server.start()
        server.execute("DROP TABLE truth")
    lock, outage = causes()
    assert (lock.late, list(outage.refused), outage.late) == ({"critical": 3}, ["normal"], {})


@pytest.mark.server
@pytest.mark.parametrize("where", ["redis", "files"])
async def test_an_incident_that_0_4_0_stored_opens_whole(
    where, new_guard, request, job_folder, tmp_path
):
    options = {}
    if where == "redis":
        redis = request.getfixturevalue("redis_server")
        for command in json.loads((STORED / "redis.json").read_text()):
            redis.execute(*(word.encode("latin-1") for word in command))
        options = {"redis": redis.url()}
    for name, text in json.loads((STORED / "files.json").read_text()).items():
        (job_folder / name).parent.mkdir(0o700, parents=True, exist_ok=True)
        (job_folder / name).write_text(text)
    job_folder.chmod(0o700)
    engine = sa.create_engine("sqlite:////srv/shop.db", creator=object, poolclass=sa.QueuePool)
    guard = new_guard(engine, name="shop", **options)
    for _ in range(2):  # The second time, it has been rewritten as a later incident would.
        (found,) = (await ask(guard, "/incidents"))["incidents"]
        assert (found["diagnosis"]["culprit"], found["refused"]) == (
            "GET /report",
            {"protected": 34},
        )
        assert (found["holders"][0]["lane"], found["statements"][0]["lanes"]) == (
            "GET /report",
            ["GET /report"],
        )
        assert found["causes"][0]["diagnosis"]["statement"] == "SELECT nap(?)"
        guard._components.time.ahead += 100 * 86_400
        await asyncio.to_thread(guard._components.monitor.observer.history._tidy)


async def test_degrading_in_a_test_affects_only_its_own_guard(site, new_guard, async_engine):
    other = new_guard(async_engine())
    await site.get("/search")
    with testing.degraded(site.guard, "GET /search"):
        await asyncio.sleep(2)
        assert (await site.get("/search")).status_code == 503
        assert (await asyncio.to_thread(other.snapshot, fleet=True)).controls == []
    site.guard.controls.degrade("GET /search")  # A real control does reach the other.
    await until(lambda: other.snapshot().controls)
