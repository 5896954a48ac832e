"""The apps in `integrations`, under each server."""

import os
import subprocess
import sys

import httpx
import pytest

from dbguard._demo.server import listening
from tests.ports import free_port
from tests.servers import PostgreSQL, replicated
from tests.support import until
from tests.test_integrations import ROOT, process

pytestmark = pytest.mark.server
UVICORN = "uvicorn app:app --host 127.0.0.1 --port {}"
PUBLIC = ("fastapi_async", "plain_starlette")


@pytest.mark.parametrize(
    ("example", "server"),
    [
        ("fastapi_async", UVICORN),
        ("fastapi_sqlmodel", UVICORN),
        ("plain_starlette", UVICORN),
        ("litestar_app", UVICORN),
        ("flask_app", "gunicorn app:app --threads 4 -b 127.0.0.1:{}"),
        ("fastapi_async", "hypercorn app:app --bind 127.0.0.1:{}"),
        ("fastapi_async", "granian app:app --interface asgi --host 127.0.0.1 --port {}"),
        (
            "plain_starlette",
            "gunicorn app:app --preload -k uvicorn.workers.UvicornWorker -b 127.0.0.1:{}",
        ),
    ],
)
async def test_an_app(example, server, tmp_path, redis_server):
    port, folder = free_port(), ROOT / "integrations" / example
    settings = {"PYTHONPATH": str(folder), "HOME": str(tmp_path), "REDIS_URL": redis_server.url()}
    with process(*server.format(port).split(), cwd=tmp_path, env=os.environ | settings):
        await until(lambda: listening(port))
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
        ) as http:
            for orders in (0, 1):
                pages = [await http.get("/sales/oslo") for _ in range(2)]
                assert [page.json() for page in pages] == [{"orders": orders}] * 2
                assert example not in PUBLIC or "hit" in pages[1].headers["cache-status"]
                assert (await http.post("/orders/oslo")).status_code == 201


async def test_a_backfill_waits_for_its_replica(tmp_path):
    port, folder = free_port(), ROOT / "integrations/replica_backfill"
    with (
        replicated(PostgreSQL) as (primary, replica),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        get, post = client.get, client.post
        settings = {"DATABASE_URL": primary.url(), "REPLICA_URL": replica.url()}
        command = *UVICORN.format(port).split(), "--app-dir", folder
        with process(*command, cwd=tmp_path, env=os.environ | settings):
            await until(lambda: listening(port))
            primary.execute("INSERT INTO orders (city) SELECT 'rome' FROM generate_series(1, 5000)")
            await until(lambda: replica.execute("SELECT to_regclass('orders')") != [(None,)])
            replica.replay(False)
            assert post("/orders/oslo").status_code == 201
            assert get("/sales/oslo").json() == {"orders": 0}
            await until(lambda: (get("/lag").json()["seconds"] or 0) > 1)
            post("/backfill")
            await until(lambda: get("/lag").json()["waiting"] == ["job backfill"])
            replica.replay(True)
            await until(lambda: replica.execute("SELECT count(region) FROM orders") == [(5001,)])
            assert get("/sales/oslo").json() == {"orders": 1}


CALLER = """
import tasks, time
first = tasks.rebuild.delay(6)
while not any(job.running_for for job in tasks.guard.snapshot(fleet=True).jobs):
    time.sleep(0.05)
print(tasks.rebuild.delay(6).get(40), first.ready(), tasks.rebuild.delay(0).get(60), first.ready())
"""


def test_a_celery_task_is_skipped_only_for_a_run_with_its_arguments(tmp_path, redis_server):
    folder = ROOT / "integrations/celery_worker"
    settings = {
        "PYTHONPATH": str(folder),
        "REDIS_URL": redis_server.url(),
        "REMAP_SIGTERM": "SIGQUIT",
    }
    options = {"cwd": tmp_path, "env": os.environ | settings}
    with process("celery", "-A", "tasks", "worker", "-c", "2", "--without-mingle", **options):
        output = subprocess.check_output(
            [sys.executable, "-c", CALLER], text=True, timeout=90, **options
        )
    assert output.split() == ["None", "False", "rebuilt", "True"]
