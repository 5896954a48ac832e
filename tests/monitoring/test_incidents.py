"""The history of incidents."""

import asyncio
import copy
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbguard import testing
from dbguard._monitoring import incidents
from dbguard._monitoring.snapshot import Cause, Diagnosis
from tests.support import ONE, Shop, lifespan


@pytest.fixture
def new_worker(new_guard, async_engine, registry):
    def new(**options):
        engine = async_engine(pool_timeout=0.3)
        shop = Shop(engine, new_guard(engine, **options), registry)

        async def hold(seconds: float = 0):
            async with engine.connect() as connection:
                await connection.execute(ONE)
                await asyncio.sleep(seconds)

        shop.app.get("/chat")(shop.guard.protect(fallback=[])(hold))
        shop.app.get("/export")(lambda: None)

        @shop.app.get("/report")
        async def report():
            async with engine.connect():
                await asyncio.sleep(1)

        return shop

    return new


async def flood(shop, path, seconds):
    """Gives how many requests had no real answer."""
    async with asyncio.TaskGroup() as requests:
        sent = []
        for _ in range(int(20 * seconds)):
            sent.append(requests.create_task(shop.get(path)))
            await asyncio.sleep(0.05)
    return sum("x-dbguard" in request.result().headers for request in sent)


async def listed(shop):
    return (await asyncio.to_thread(shop.guard.snapshot, fleet=True)).incidents


async def test_an_incident_has_an_end_each_cause_its_refusals_and_its_controls(new_worker, caplog):
    async with lifespan((shop := new_worker()).app):
        protected = await flood(shop, "/chat?seconds=1", 4)
        shop.guard.controls.degrade("/export", duration=3)
        normal = await flood(shop, "/report", 6)
        assert [each.ended for each in await listed(shop)] == [None]
        await asyncio.sleep(30)
        (incident,) = await listed(shop)
    assert [cause.diagnosis.culprit for cause in incident.causes] == ["GET /chat", "GET /report"]
    assert incident.refused == {"protected": protected, "normal": normal}
    assert [e.text for e in incident.controls] == [
        "In force: degrade /export",
        "Lifted: degrade /export",
    ]
    assert 10 < incident.ended - incident.at < 25
    assert incident.diagnosis.taken_at.startswith("tests/monitoring/test_incidents.py:")
    assert [caplog.text.count(x) for x in ("Shedding began", "cause has changed", "is over")] == [
        1
    ] * 3


async def test_a_restart_in_the_middle_leaves_one_incident(new_worker):
    refused = 0
    for _ in range(2):
        async with lifespan((shop := new_worker()).app):
            refused += await flood(shop, "/chat?seconds=1", 3)
            await asyncio.sleep(1.5)
        shop.guard.close()
    (incident,) = await listed(shop := new_worker())
    assert (len(incident.causes), incident.refused) == (1, {"protected": refused})
    testing.reset(shop.guard)
    assert await listed(new_worker()) == []


@pytest.mark.real_time
@pytest.mark.slow
async def test_the_fleet_has_one_list(new_worker, store):
    one, other = workers = [new_worker(**store) for _ in range(2)]
    async with lifespan(one.app), lifespan(other.app):
        refused = sum(await asyncio.gather(*(flood(w, "/chat?seconds=0.5", 1.5) for w in workers)))
        for _ in range(100):
            found = [await listed(worker) for worker in workers]
            if all(each and each[0].refused == {"protected": refused} for each in found):
                break
            await asyncio.sleep(0.1)
    assert [[each.refused for each in listing] for listing in found] == [
        [{"protected": refused}]
    ] * 2


def record(at, seconds, refused=0, culprit="a"):
    cause = Cause(at, at + seconds, Diagnosis("idle", "", culprit), {"normal": refused})
    return incidents.IncidentRecord(at, at + seconds, "", [cause])


def test_blips_do_not_push_a_large_incident_out():
    records = [record(0, 600, 50_000)]
    for number in range(1, 500):
        records = incidents.kept([*records, record(1000 * number, 2, 3)], 1000 * number)
    assert (len(records), records[0].at, records[-1].at) == (50, 0, 499_000)


@given(
    st.lists(
        st.builds(
            record,
            st.integers(0, 99),
            st.integers(0, 20),
            st.integers(0, 9),
            st.sampled_from("abc"),
        )
    )
)
def test_joining_counts_each_part_once_and_incidents_never_overlap(records):
    parts = {f"part {number}": each for number, each in enumerate(records)}
    before, once = copy.deepcopy(parts), incidents.joined(parts)
    again = incidents.joined({**parts, **{each.id: each for each in once}})
    assert [each.incident(0) for each in again] == [each.incident(0) for each in once]
    refused = sum(each.incident(0).refused["normal"] for each in once)
    assert refused == sum(each.causes[0].refused["normal"] for each in records)
    assert parts == before
    assert all(b.at - a.until > incidents.ENDS_AFTER for a, b in pairwise(once))
