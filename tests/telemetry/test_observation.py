"""Metrics, log lines and listeners."""

import asyncio
import logging
import os
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from pybreaker import CircuitBreakerListener

from dbguard._admission.gate import Gate
from tests.support import gate_of, until, waiting

LANE = {"guard": "default", "engine": "shop.db", "lane": "GET /page"}


class Recorder(CircuitBreakerListener):
    def __init__(self):
        self.seen = []

    def state_change(self, cb, old_state, new_state):
        self.seen.append((cb.name, old_state.name, new_state.name))


@pytest.fixture
def page(shop):
    shop.app.get("/page")(shop.guard.protect()(shop.query))


async def trip(shop):
    async with shop.exhausted():
        for _ in range(3):
            await asyncio.gather(*(shop.get("/page") for _ in range(30)))


async def recover(shop, clock):
    clock.skip(1.1)
    assert (await shop.get("/page")).json() == 1


@pytest.mark.usefixtures("page")
async def test_lanes_are_measured(shop, clock):
    clock.stop()

    def value(name, **labels):
        return shop.registry.get_sample_value(f"dbguard_{name}", LANE | labels)

    async with shop.exhausted():
        request = asyncio.create_task(shop.get("/page"))
        await until(lambda: waiting(shop.engine))
        assert (value("connections_waiting"), value("connections_held")) == (1, 0)
        clock.skip(0.04)
    await request
    await shop.get("/page")
    assert (value("connections_waiting"), value("breaker_state")) == (0, 0)
    assert value("lane_limit") >= 2
    assert value("acquire_seconds_count") == value("hold_seconds_bucket", le="0.001") == 2
    assert value("acquire_seconds_sum") == pytest.approx(0.04)


async def test_a_critical_route_is_named_before_its_first_connection(shop):
    shop.app.get("/page")(shop.guard.critical()(shop.query))
    shop.guard.controls.degrade("/page")
    assert (await shop.get("/page")).status_code == 503
    assert shop.registry.get_sample_value("dbguard_lane_info", LANE | {"tier": "critical"}) == 1


async def test_quick_lanes_of_a_large_app_share_their_series(shop, clock):
    async def slow():
        async with shop.engine.connect():
            clock.skip(0.3)

    for number in range(40):
        shop.app.get(f"/quick/{number}")(shop.query)
    shop.app.get("/slow")(slow)
    shop.app.get("/pay")(shop.query)
    shop.guard.critical("/pay")
    clock.stop()
    for _ in range(2):
        for path in (*(f"/quick/{number}" for number in range(40)), "/slow", "/pay"):
            await shop.get(path)
        samples = [sample for family in shop.registry.collect() for sample in family.samples]
    holds = {s.labels["lane"]: s.value for s in samples if s.name == "dbguard_hold_seconds_count"}
    own = [*(f"GET /quick/{number}" for number in range(15)), "GET /slow", "GET /pay"]
    assert holds == dict.fromkeys(own, 2) | {"other normal lanes": 50}
    assert {s.labels["lane"] for s in samples if s.name == "dbguard_connections_held"} == set(holds)
    assert shop.requests("GET /quick/39", "served") == 2
    for lane in gate_of(shop.engine).lanes.values():
        lane.refused = 1
    shared = "dbguard_hold_seconds_count", LANE | {"lane": "other normal lanes"}
    assert shop.registry.get_sample_value(*shared) == 50


@pytest.mark.usefixtures("page")
async def test_a_breaker_reports_each_change_and_no_refusal(shop, clock, caplog):
    caplog.set_level(logging.INFO, "dbguard")
    shop.guard.add_listener(recorder := Recorder())
    await trip(shop)
    assert shop.registry.get_sample_value("dbguard_breaker_state", LANE) > 0
    await recover(shop, clock)
    assert shop.registry.get_sample_value("dbguard_breaker_state", LANE) == 0
    closings = "dbguard_breaker_transitions_total", LANE | {"state": "closed"}
    assert shop.registry.get_sample_value(*closings) == 1
    name = "shop.db: GET /page"
    assert recorder.seen[0] == (name, "closed", "open")
    assert recorder.seen[-1] == (name, "half-open", "closed")
    # The incident is logged too, by a thread of its own, as time passes during the recovery.
    opened, closed = (m for m in caplog.messages if not m.startswith("Shedding began"))
    assert opened.startswith(f"Breaker [{name}] opened: GET /page waited")
    assert closed == f"Breaker [{name}] closed"


@pytest.mark.usefixtures("page")
async def test_broken_listeners_and_metrics_harm_nobody(shop, clock, monkeypatch):
    broken, recorder = Recorder(), Recorder()
    broken.seen = None
    shop.guard.add_listener(broken)
    shop.guard.add_listener(recorder)
    monkeypatch.setattr(Gate, "limit", lambda *_: 1 / 0)
    await trip(shop)
    assert b"dbguard_capacity{" not in generate_latest(shop.registry)
    await recover(shop, clock)
    assert recorder.seen[-1][2] == "closed"


def test_two_guards_do_not_collide(sync_engine, new_guard, registry):
    engines = sync_engine(2), sync_engine(3)
    for engine in engines:
        new_guard(engine)
    capacities = [
        registry.get_sample_value("dbguard_capacity", {"guard": name, "engine": "shop.db"})
        for name in ("default", "default-2")
    ]
    assert capacities == [2, 3]


def test_credentials_stay_out_of_metrics(sync_engine, new_guard, registry):
    new_guard(engine := sync_engine(url="postgresql+psycopg://ann:hunter2@127.0.0.1/shop"))
    assert b'engine="shop"' in generate_latest(registry)
    assert engine.url.password.encode() not in generate_latest(registry)


WORKER = """
import sys, sqlalchemy as sa, dbguard
engine = sa.create_engine("sqlite://", poolclass=sa.QueuePool)
guard = dbguard.Guard(engine)
for _ in range(3):
    engine.connect().close()
with engine.connect():
    sys.stdin.read()
"""


@pytest.mark.real_time
async def test_workers_add_up_in_multi_process_mode(tmp_path):
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(tmp_path))
    labels = {"guard": "default", "engine": "sqlite", "lane": "background"}

    def values():
        names = ("connections_held", "hold_seconds_count", "breaker_state")
        return [registry.get_sample_value(f"dbguard_{name}", labels) for name in names]

    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    start = asyncio.create_subprocess_exec
    workers = [
        await start(sys.executable, "-c", WORKER, env=environment, stdin=subprocess.PIPE)
        for _ in range(2)
    ]
    try:
        await until(lambda: values() == [2, 6, 0])
    finally:
        for worker in workers:
            await worker.communicate(b"")
    assert values() == [0, 8, 0]
