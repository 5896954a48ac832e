"""The `dbguard_reset` fixture, in a user's own run of pytest."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.real_time, pytest.mark.slow]

ASKS = """
import itertools

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

from dbguard import Guard, GuardMiddleware, Public

pytestmark = pytest.mark.usefixtures("dbguard_reset")
numbers = itertools.count()


def make(name):
    app, guard = FastAPI(), Guard(sa.create_engine("sqlite:///shop.db"), name=name, **OPTIONS)
    app.get("/page")(guard.protect(cache=Public(600))(lambda: next(numbers)))
    app.get("/report")(lambda: "report")
    app.add_middleware(GuardMiddleware, guard=guard)
    return app, guard


lasting = make("lasting")


@pytest.fixture(params=["lasting", "closed", "forgotten"])
def shop(request):
    app, guard = lasting if request.param == "lasting" else make(request.param)
    with TestClient(app) as client:
        yield client, guard
    if request.param == "closed":
        guard.close()


@pytest.mark.parametrize("turn", range(2))
def test_nothing_is_left_from_the_last_turn(shop, turn):
    client, guard = shop
    expected = next(numbers) + 1
    assert [client.get("/page").json() for _ in range(2)] == [expected] * 2
    assert client.get("/report").status_code == 200
    guard.controls.degrade("/report")
    assert client.get("/report").status_code == 503
"""

DOES_NOT_ASK = """
import sys

def test_nothing_is_imported(request):
    assert request.config.pluginmanager.has_plugin("dbguard")
    assert not {"dbguard", "prometheus_client", "sqlalchemy"} & set(sys.modules)
"""


def run_pytest(folder, source):
    (folder / "test_shop.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100).stdout


def test_each_test_gets_a_clean_cache_and_controls(tmp_path, store):
    assert "6 passed" in run_pytest(tmp_path, f"OPTIONS = {store!r}\n{ASKS}")


def test_a_run_that_does_not_ask_imports_nothing(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, DOES_NOT_ASK)
