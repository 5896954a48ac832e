import os
import subprocess
import sys

import pytest

from tests.test_integrations import ROOT, process

pytestmark = pytest.mark.server


def check(stack, **options):
    command = [sys.executable, "-m", "tests.lanes.stacks", stack]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def options_for(folder, **settings):
    inherited = {k: v for k, v in os.environ.items() if k not in ("DATABASE_URL", "REDIS_URL")}
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "integrations/celery_worker")))
    return {"cwd": folder, "env": inherited | {"PYTHONPATH": paths, **settings}}


@pytest.mark.parametrize("stack", ["flask", "litestar", "strawberry", "strawberry_def", "users"])
def test_wiring(stack, tmp_path):
    check(stack, **options_for(tmp_path, SECRET_KEY="test"))


def test_a_celery_worker_joins_the_fleet_and_loses_no_degraded_task(tmp_path, redis_server):
    options = options_for(tmp_path, REDIS_URL=redis_server.url(), REMAP_SIGTERM="SIGQUIT")
    app = "tests.lanes.celery_tasks:celery"
    with process("celery", "-A", app, "worker", "-c", "2", "--without-mingle", **options):
        check("celery", **options)
