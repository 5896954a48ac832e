"""The diagnosis of each kind of outage: on real fleets, and at every reading in virtual time."""

import asyncio
import contextlib
import itertools
from dataclasses import replace

import pytest
from fastapi import Request

from tests.conftest import need
from tests.servers import MariaDB, PostgreSQL
from tests.support import ONE
from tests.troubled_app import create_tables
from tests.troubles import INNOCENT as INNOCENT_STREAMS
from tests.troubles import TROUBLES, Fleet, readings, sent

LIGHT = [replace(stream, rate=stream.rate / 2) for stream in INNOCENT_STREAMS]
SETTINGS = itertools.cycle(
    [("asyncpg", 2, True), ("pymysql", 2, False), ("psycopg", 1, False), ("aiomysql", 1, True)]
)
CASES = [
    (name, *(("psycopg", 2, True) if trouble.pooler else next(SETTINGS)))
    for name, trouble in TROUBLES.items()
    if not trouble.burns
]


@pytest.mark.server
@pytest.mark.parametrize(("name", "kind_of_driver", "workers", "with_redis"), CASES)
async def test_each_outage_is_named(request, name, kind_of_driver, workers, with_redis):
    trouble, server = TROUBLES[name], MariaDB if "mysql" in kind_of_driver else PostgreSQL
    redis = request.getfixturevalue("redis_server").url() if with_redis else None
    need(server)
    if name.startswith("hot-"):  # As hot, for a quarter of the processor time.
        url = "/orders" if name == "hot-row" else "/items/1/buy"
        trouble = replace(trouble, streams=(sent(50, url, "POST", x_item=1, x_cost=0.04),))
    with server() as database:
        create_tables(database)
        with Fleet(database, kind_of_driver, workers, redis, trouble) as fleet:
            async with fleet.in_trouble(40, LIGHT) as traffic:
                seen = []
                async with contextlib.aclosing(readings(traffic, 38)) as each_reading:
                    async for _, found in each_reading:
                        seen.append(found)
                        if len(seen) > 1 and all(map(trouble.is_named_by, seen[-2:])):
                            break
    assert trouble.is_named_by(seen[-1]), [found["sentence"] for found in seen[-5:]]
    if trouble.kind in ("slow-sql", "caller", "hot-spot", "lock", "avalanche"):
        assert seen[-1]["statement"]
        assert seen[-1]["line"].startswith("tests/troubled_app.py:")


@pytest.fixture
def site(shop):
    """Each request holds a connection for as long as its `x-cost` says."""

    async def work(request: Request):
        async with shop.engine.connect() as connection:
            await connection.execute(ONE)
            await asyncio.sleep(float(request.headers.get("x-cost", 0.002)))

    shop.app.get("/search")(work), shop.app.get("/other")(work)
    shop.app.post("/orders")(shop.guard.critical()(lambda: None))
    return shop


async def play(shop, seconds, *streams):
    """Each stream is a rate, a path and headers. Gives the diagnosis of every 0.1 s."""

    async def send(rate, path, headers):
        for number in range(int(rate * seconds)):
            given = {"authorization": f"Bearer {number}", **headers}
            requests.create_task(shop.get(path, headers=given))
            await asyncio.sleep(1 / rate)

    seen = []
    async with asyncio.TaskGroup() as requests:
        for stream in streams:
            requests.create_task(send(*stream))
        for _ in range(int(seconds * 10)):
            await asyncio.sleep(0.1)
            seen.append(shop.guard.snapshot())
    return seen


INNOCENT = (10, "/search", {})
HEAVY = {"x-cost": "1", "authorization": "Bearer s3cr3t-s3cr3t"}


@pytest.mark.parametrize(
    ("stream", "kind", "culprit"),
    [((12, "/search", HEAVY), "caller", "key-"), ((12, "/other", HEAVY), "idle", "GET /other")],
)
@pytest.mark.slow
async def test_one_cause_gives_one_answer_and_then_calm(site, stream, kind, culprit):
    seen = await play(site, 6, INNOCENT, stream)
    assert {(s.diagnosis.kind, s.diagnosis.culprit[: len(culprit)]) for s in seen[20:]} == {
        (kind, culprit)
    }
    assert all(s.diagnosis.kind != "calm" for s in seen if any(x.refused for x in s.lanes))
    assert "s3cr3t" not in repr(seen)
    after = await play(site, 12, INNOCENT)
    assert {s.diagnosis.kind for s in after} == {kind, "calm"}
    assert after[-1].diagnosis.kind == "calm"


async def test_the_only_caller_is_no_culprit(site):
    proxy = {"authorization": "proxy"}
    seen = await play(site, 5, (10, "/search", proxy), (12, "/search", {**proxy, "x-cost": "1"}))
    assert {s.diagnosis.kind for s in seen} == {"calm", "idle"}


async def test_a_well_used_pool_is_calm(site):
    seen = await play(site, 5, INNOCENT, (3, "/other", {"x-cost": "0.5"}))
    assert {s.diagnosis.kind for s in seen} == {"calm"}
    assert seen[-1].incidents == []


@pytest.mark.parametrize("guard_options", [{"caller": lambda r: r.headers["authorization"][7:]}])
async def test_a_credential_is_not_shown_even_if_the_app_names_callers_by_it(site):
    seen = await play(site, 3, INNOCENT, (12, "/search", HEAVY))
    assert seen[-1].diagnosis.culprit.startswith("key-")
    assert "s3cr3t" not in repr(seen)


async def test_the_caller_that_is_named_can_be_shut_out_alone(site):
    found = (await play(site, 3, INNOCENT, (12, "/search", HEAVY)))[-1].diagnosis
    site.guard.controls.degrade(caller=f" {found.culprit.upper()}")
    own = {"authorization": HEAVY["authorization"]}
    answers = [await site.get("/other", headers=own), await site.get("/other")]
    assert [answer.status_code for answer in answers] == [503, 200]
    site.guard.controls.restore(caller=found.culprit)
    assert (await site.get("/other", headers=own)).status_code == 200


@pytest.mark.parametrize(
    ("path", "pattern"), [("/other", "GET /other"), ("/other", "/oth*"), ("/search", None)]
)
async def test_a_remedy_that_is_in_force_is_not_suggested(site, path, pattern):
    found = (await play(site, 3, INNOCENT, (12, path, HEAVY)))[-1].diagnosis
    assert [remedy.target for remedy in found.remedies] == [found.culprit]
    caller = None if pattern else found.culprit
    site.guard.controls.degrade(pattern, caller=caller)
    after = site.guard.snapshot().diagnosis
    assert (after.culprit, after.remedies) == (found.culprit, [])
    site.guard.controls.restore(pattern, caller=caller)
    assert site.guard.snapshot().diagnosis.remedies == found.remedies


async def test_it_is_not_calm_while_a_critical_route_is_degraded(site):
    assert site.guard.snapshot().diagnosis.critical.state in ("none", "idle")
    await site.post("/orders")
    assert site.guard.snapshot().diagnosis.critical.state == "served"
    site.guard.controls.degrade("*")
    found = site.guard.snapshot().diagnosis
    assert (found.kind, found.critical.state, found.critical.degraded) == (
        "degraded",
        "down",
        ["POST /orders"],
    )
    assert [remedy.command for remedy in found.remedies] == ["dbguard restore '*'"]
    await site.post("/orders")
    assert site.guard.snapshot().diagnosis.critical.refused == 1


@pytest.mark.parametrize("guard_options", [{"mode": "observe"}])
async def test_those_that_wait_in_the_pool_itself_hold_nothing(site):
    slow = {"x-cost": "0.2"}
    requests = asyncio.gather(
        *(site.get("/other", headers=slow) for _ in range(40)), return_exceptions=True
    )
    await asyncio.sleep(0.1)
    site.guard.controls.set_mode("enforce")
    (engine,) = site.guard.snapshot().engines
    await requests
    assert (engine.held, engine.waiting >= 34) == (5, True)
