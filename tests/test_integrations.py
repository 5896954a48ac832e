"""The alert rules and the dashboard, and metrics under real worker processes."""

import contextlib
import json
import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from dbguard import Guard, GuardMiddleware, Public
from dbguard._demo.server import listening
from tests.conftest import need
from tests.ports import free_port
from tests.servers import Prometheus, find
from tests.support import until

ROOT = Path(__file__).parent.parent
RULES = ROOT / "integrations/prometheus"
ALERTS = re.findall(r"alert: (\w+)", (RULES / "alerts.yml").read_text())


@pytest.mark.server
def test_alert_rules():
    need(Prometheus)
    command = [find("promtool"), "test", "rules", "alerts_test.yml"]
    result = subprocess.run(command, cwd=RULES, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for page in (RULES / "alerts_test.yml", ROOT / "docs/operating.md"):
        assert [alert for alert in ALERTS if alert not in page.read_text()] == []


@contextlib.contextmanager
def process(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", *arguments], text=True, **options) as started:
        try:
            yield started
        finally:
            started.terminate()


async def test_each_query_of_the_dashboard_finds_data_in_the_served_demo(redis_server, tmp_path):
    need(Prometheus)
    dashboard = json.loads((ROOT / "integrations/grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    empty = {q.replace("$guard", ".+").replace("$__rate_interval", "10s") for q in queries}
    serve = ("dbguard", "demo", "--serve", "--redis-url", redis_server.url())
    with (
        (tmp_path / "errors").open("w") as errors,
        process(*serve, stdout=subprocess.PIPE, stderr=errors) as demo,
    ):
        lines = "".join(demo.stdout.readline() for _ in range(4))
        address, token = re.search(r"http://(\S+)/status/#token=(\w+)", lines).groups()
        with Prometheus(address) as prometheus:

            def all_found():
                empty.difference_update([q for q in empty if prometheus.execute(q)])
                return not empty

            await until(all_found)
            names = set(re.findall(r"dbguard_(?!replica)\w+", (RULES / "alerts.yml").read_text()))
            assert [name for name in names if not prometheus.execute(name)] == []
        async with httpx.AsyncClient(
            trust_env=False, headers={"authorization": f"Bearer {token}"}
        ) as http:
            assert (await http.get(f"http://{address}/status/snapshot")).json()["holders"]
    assert (demo.returncode, listening(int(address.partition(":")[2]))) == (130, False)
    assert redis_server.execute("KEYS", "*") == []
    assert "Traceback" not in (tmp_path / "errors").read_text()


def counting_app():
    app = FastAPI()
    app.state.engine = sa.create_engine("sqlite://", poolclass=sa.QueuePool, max_overflow=0)
    guard = Guard(app.state.engine)
    app.add_middleware(GuardMiddleware, guard=guard)
    app.get("/pid")(lambda: os.getpid())
    return app


@pytest.mark.server
@pytest.mark.parametrize(
    "server",
    [
        "uvicorn --factory {app} --workers 2 --host 127.0.0.1 --port {port}",
        "gunicorn {app}() --preload -w 2 -k uvicorn.workers.UvicornWorker -b 127.0.0.1:{port}",
    ],
    ids=["uvicorn", "gunicorn"],
)
async def test_metrics_stay_right_when_a_worker_dies(server, tmp_path):
    registry, port = CollectorRegistry(), free_port()
    MultiProcessCollector(registry, str(tmp_path))

    def figures():
        capacity = {"guard": "default", "engine": "sqlite"}
        served = {"guard": "default", "route": "GET /pid", "outcome": "served"}
        # A worker's file may be gone, or still empty, which older clients cannot read.
        with contextlib.suppress(FileNotFoundError, struct.error):
            value = registry.get_sample_value
            return value("dbguard_capacity", capacity), value("dbguard_requests_total", served)

    command = server.format(app=f"{__name__}:counting_app", port=port).split()
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "HOME": str(tmp_path)}
    with process(*command, env=environment, cwd=ROOT) as master:
        await until(lambda: figures() == (10, None) and listening(port))
        async with httpx.AsyncClient(trust_env=False) as http:
            pids = [(await http.get(f"http://127.0.0.1:{port}/pid")).json() for _ in range(7)]
        await until(lambda: figures() == (10, 7))
        master.send_signal(signal.SIGSTOP)  # So that no new worker hides the loss.
        try:
            (worker,) = [p for p in psutil.Process(master.pid).children() if p.pid == pids[0]]
            worker.kill()
            await until(lambda: figures() == (5, 7))
        finally:
            master.send_signal(signal.SIGCONT)
        await until(lambda: figures() == (10, 7))


async def test_the_current_span_gets_the_outcome_and_the_wait(shop):
    shop.app.get("/feed")(shop.query)
    shop.guard.protect("/feed", cache=Public(60))
    shop.app.get("/offers")(shop.query)
    shop.guard.protect("/offers", fallback=0)

    async def traced(path):
        with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
            await shop.get(path)
        assert span.attributes["dbguard.lane"] == f"GET {path}"
        return span.attributes["dbguard.outcome"], span.attributes["dbguard.wait"]

    assert [(await traced("/feed"))[0] for _ in range(2)] == ["loaded", "hit"]
    assert await traced("/offers") == ("served", 0)
    async with shop.exhausted():
        outcome, wait = await traced("/offers")
    assert (outcome, wait >= 0.1) == ("fallback", True)
