"""What a release stored in Redis must open in every later one.

The files in `stored/` are never rewritten. A new format gets a new file, made with
`python -m tests.test_stored_format FILE`, and the old ones go on being tested.
"""

import asyncio
import datetime as dt
import itertools
import json
import math
import re
import sys
import time
import uuid
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from dbguard import Guard, GuardMiddleware, Overloaded, Public
from dbguard._shared.host.folder import try_lock
from tests.servers import Redis
from tests.support import client, until

pytestmark = pytest.mark.server

CENTURY = dt.timedelta(days=36_500)
PLAIN = {
    "kinds": [None, True, 1, 1.5, "é", b"\xff", (1,), {2}, frozenset({3}), 1 << 70],
    "money": Decimal("1.10"),
    "id": uuid.UUID(int=7),
    "times": [dt.datetime(2027, 1, 1, 12), dt.date(2027, 1, 1), dt.time(12), dt.timedelta(1, 2)],
}


class Cart(BaseModel):
    total: Decimal
    items: list[str] = []


class App:
    """Only while `recording` can it make anything itself."""

    def __init__(self, url, recording):
        # A guard does not keep its engines alive.
        self.engine = engine = sa.create_engine("sqlite://", poolclass=sa.NullPool)
        self.guard = guard = Guard(
            engine, capacity=2, redis=url, per=None, registry=CollectorRegistry()
        )
        self.app = FastAPI()
        self.app.add_middleware(GuardMiddleware, guard=guard)

        def made(value):
            if not recording:
                raise Overloaded
            return value

        def cart(user: int, day: dt.date) -> Cart:
            return made(Cart(total=Decimal("9.90"), items=["tea"]))

        def plain() -> dict:
            return made(PLAIN)

        for function in (cart, plain):
            function.__module__, function.__qualname__ = "shop", function.__name__
        self.cart = guard.cached(CENTURY, stale=math.inf, tags="user:{user}")(cart)
        self.plain = guard.cached(CENTURY, stale=math.inf)(plain)

        @self.app.get("/feed/{city}")
        @guard.protect(cache=Public(CENTURY, stale=math.inf, tags="city:{city}"))
        async def feed(city: str):
            return made(Response(b"page\n\xff", headers={"vary": "X-Size", "x-total": "3"}))

        # A function gives a stale copy only in a request, whose response can say so.
        self.results = []

        @self.app.get("/functions")
        @guard.protect(fallback=None)
        def functions():
            self.results = [self.cart(7, dt.date(2027, 1, 1)), self.plain()]

        rows = sa.select(sa.column("id", sa.Integer)).select_from(
            sa.text("(SELECT 1 AS id UNION SELECT 2)" if recording else "missing")
        )
        self.keys = guard.known_keys("items", rows, every=CENTURY)

    async def check(self, marks=(None,)):
        async with client(self.app) as http:
            await http.get("/functions")
            page = await http.get("/feed/oslo?a=1")
        assert self.results == [Cart(total=Decimal("9.90"), items=["tea"]), PLAIN]
        assert (page.content, page.headers["x-total"]) == (b"page\n\xff", "3")
        assert page.headers.get("x-dbguard") in marks
        await until(lambda: self.keys.ready and self.keys._kept._pointer)
        assert [self.keys._kept.doubt(n) is None for n in (1, 2, 3, 4)] == [True, True, True, False]


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("stored/*.json")), ids=lambda f: f.stem
)
@pytest.mark.parametrize("other_code", [False, True])
async def test_it_opens(file, other_code, redis_server, monkeypatch):
    if other_code:
        for module in ("_asgi.public", "_cache.caching"):
            monkeypatch.setattr(f"dbguard.{module}.code_version", lambda _: "0" * 8)
    monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)
    for command in json.loads(file.read_text()):
        redis_server.execute(*(word.encode("latin-1") for word in command))
    # As if just made, whatever this machine's clock says.
    now = b"%d" % (redis_server.execute("TIME")[0] * 1000)
    for key in redis_server.execute("KEYS", "*:entry:*"):
        redis_server.execute("SETRANGE", key, 0, now)
    app = App(redis_server.url(), recording=False)
    try:
        # An entry that names its code is stale under another Python, whose bytecode differs.
        await app.check((None,) if file.stem == "format-1" else (None, "stale"))
        await app.guard.ainvalidate("user:7")
        with pytest.raises(Overloaded):
            app.cart(7, dt.date(2027, 1, 1))
    finally:
        app.guard.close()


@pytest.mark.parametrize("where", ["redis", "file"])
def test_a_jobs_state_and_the_controls_open(
    where, new_guard, redis_server, job_folder, monkeypatch
):
    monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)
    stored = json.loads((Path(__file__).parent / "stored/jobs/format-1.json").read_text())
    for key, fields in stored["redis"].items():
        redis_server.execute("HSET", key, *itertools.chain(*fields.items()))
    job_folder.mkdir()
    for name, state in stored["files"].items():
        (job_folder / name).write_text(json.dumps(state))
    guard = new_guard(redis=redis_server.url() if where == "redis" else None)
    guard.job("tidy", every=CENTURY)(lambda: None)
    seen = guard.snapshot(fleet=True)
    assert seen.jobs[0].success_age == pytest.approx(time.time() - 1_700_000_000, abs=60)
    assert guard._components.job_runner.jobs["tidy"].due_in() > 0
    if where == "redis":
        assert seen.controls == ["degrade GET /feed/*", "mode observe", "pause tidy"]


RELEASED = Path(__file__).parent / "stored/0.4.0"


@pytest.mark.parametrize("where", ["redis", "files"])
async def test_the_controls_schedule_and_filter_of_the_last_release_open(
    where, new_guard, sync_engine, redis_server, job_folder
):
    job_folder.mkdir()
    if where == "redis":
        for command in json.loads((RELEASED / "redis.json").read_text()):
            redis_server.execute(*(word.encode("latin-1") for word in command))
        now = b"%d" % (redis_server.execute("TIME")[0] * 1000)
        redis_server.execute("SETRANGE", *redis_server.execute("KEYS", "*:entry:*"), 0, now)
    else:
        for name, text in json.loads((RELEASED / "files.json").read_text()).items():
            (job_folder / name).parent.mkdir(exist_ok=True)
            (job_folder / name).write_text(text)
    engine = sync_engine(url="sqlite:////srv/shop.db")
    url = f"{redis_server.url()}?socket_timeout=2" if where == "redis" else None
    guard = new_guard(engine, name="shop", redis=url)
    guard.job("tidy", every=CENTURY)(lambda: None)
    # Controls in files last while a worker does, and a worker of 0.4.0 holds this lock.
    with try_lock(job_folder / "3ec90a89014d516288878de44b616c6c.ring", shared=True):
        await until(
            lambda: guard.snapshot().controls and guard.snapshot().jobs[0].success_age is not None
        )
    seen = guard.snapshot()
    assert seen.controls == [
        "degrade --caller acme",
        "degrade GET /feed/{city}",
        "degrade export",
        "mode observe",
        "pause mail",
    ]
    assert seen.lifts == {"degrade --caller acme": pytest.approx(4952655361, abs=1)}
    secret = {"redis": "f030425cf40906f5", "files": "ae7e5f86791d0686"}[where]
    assert guard._components.flags.secret.startswith(secret)
    age = max(0, time.time() - 1_799_055_337)
    assert seen.jobs[0].success_age == pytest.approx(age, abs=60)
    assert guard._components.job_runner.jobs["tidy"].due_in() > 0
    if where == "redis":
        keys = guard.known_keys("items", sa.select(sa.column("id", sa.Integer)), every=CENTURY)
        await until(lambda: keys.ready)
        assert [keys._kept.doubt(n) is None for n in (1, 2, 3, 4)] == [True, True, True, False]


def record(file):
    with Redis() as server:
        app = App(server.url(), recording=True)
        app.keys.add(3)
        asyncio.run(app.check())
        app.guard.close()
        server.execute(
            "DEL", *server.execute("KEYS", "*:database")
        )  # It is a path of this machine.
        keys = sorted(server.execute("KEYS", "*"))
        commands = [command for key in keys for command in remaking(server, key)]
    lines = (json.dumps([word.decode("latin-1") for word in command]) for command in commands)
    Path(file).write_text("[\n" + ",\n".join(lines) + "\n]\n")


def remaking(server, key):
    def raw(*command):
        return server.execute("EVAL", "return redis.call(unpack(ARGV))", 0, *command)

    match server.execute("TYPE", key):
        case b"string":
            value = raw("GET", key)
            runs = re.finditer(rb"[^\0]+", value) if b":bits:" in key else ()
            yield (
                [b"SETRANGE", key, b"%d" % (len(value) - 1), b"\0"]
                if runs
                else [b"SET", key, value]
            )
            yield from ([b"SETRANGE", key, b"%d" % run.start(), run[0]] for run in runs)
        case b"list":
            yield [b"RPUSH", key, *raw("LRANGE", key, 0, -1)]
        case b"hash":
            yield [b"HSET", key, *raw("HGETALL", key)]
        case b"zset":
            yield [b"ZADD", key, *reversed(raw("ZRANGE", key, 0, -1, "WITHSCORES"))]


if __name__ == "__main__":
    record(sys.argv[1])
