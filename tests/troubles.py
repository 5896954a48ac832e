"""Each kind of outage with its true cause, and a fleet to play it on."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import monotonic

import aiohttp
import sqlalchemy as sa

from dbguard._demo.server import serve
from dbguard._demo.traffic import Stream, Traffic
from tests.servers import PgBouncer
from tests.troubled_app import ITEMS, LISTS, TOKEN

FAULT_AT = 2.0
SIGNED = {"authorization": f"Bearer {TOKEN}"}
TENANT = "<img src=x onerror=alert()>"


def sent(rate, path, method="GET", *, name="culprit", patience=None, **given):
    """`given` are headers. By default each request has a caller and an item of its own."""

    def options(chance):
        headers = {"authorization": f"Bearer {chance.randrange(10**5)}"}
        headers["x-item"] = str(chance.randrange(2, ITEMS))
        headers |= {key.replace("_", "-"): str(value) for key, value in given.items()}
        return {"headers": headers, "timeout": aiohttp.ClientTimeout(total=patience or 30)}

    start = FAULT_AT if name == "culprit" else 0
    return Stream(
        name, rate, path if callable(path) else lambda _: path, method, start, options=options
    )


def numbered(template, first, end):
    return lambda chance: template.format(chance.randrange(first, end))


SEARCH, ANY_LIST = numbered("/search?q={}", 0, 10**6), numbered("/lists/{}", 0, LISTS)
INNOCENT = (
    sent(25, "/orders", "POST", name="orders"),
    sent(25, numbered("/items/{}/buy", 2, ITEMS), "POST", name="orders"),
    sent(30, numbered("/products/{}", 0, ITEMS), name="cheap"),
    sent(30, SEARCH, name="searches"),
)
CALM_LISTS = replace(sent(60, ANY_LIST, name="lists"), end=FAULT_AT)
FEED = sent(100, numbered("/feed/{}", 0, 100), name="pages")
PAGE = sent(80, "/page", name="pages")


@contextlib.asynccontextmanager
async def idle_transaction(fleet, statement):
    with sa.create_engine(fleet.database.url(), poolclass=sa.NullPool).connect() as idle:
        idle.exec_driver_sql(statement)
        yield
        idle.invalidate()  # An operator may have ended it.


@contextlib.asynccontextmanager
async def lock_queue(fleet, _):
    async with idle_transaction(fleet, "SELECT n FROM catalogue WHERE id = 1"):
        alter = "ALTER TABLE catalogue ADD COLUMN extra int"
        altering = asyncio.create_task(asyncio.to_thread(fleet.database.execute, alter))
        yield
    await altering
    fleet.database.execute("ALTER TABLE catalogue DROP COLUMN extra")


def in_database(begin, end):
    @contextlib.asynccontextmanager
    async def fault(fleet, _):
        await asyncio.to_thread(getattr(fleet.database, begin))
        try:
            yield
        finally:
            await asyncio.to_thread(getattr(fleet.database, end))

    return fault


def in_app(name):
    @contextlib.asynccontextmanager
    async def fault(_, traffic):
        await traffic.send_to_all("POST", f"/fault/{name}")
        yield

    return fault


@dataclass
class Trouble:
    kind: str
    culprit: str
    """A regular expression."""
    streams: tuple = ()
    fault: Callable = lambda *_: contextlib.nullcontext()
    tasks: Stream | None = None
    """For a process of tasks, which has a guard unless `kind` is `saturated`."""
    pooler: int = 0
    per_worker: bool = False
    """Whether the rates are those for one worker."""
    burns: bool = False
    """It takes a whole processor."""

    def is_named_by(self, diagnosis):
        named = re.fullmatch(self.culprit, diagnosis["culprit"] or "")
        return diagnosis["kind"] == self.kind and bool(named)


TROUBLES = {
    "heavy-tenant": Trouble(
        "caller", re.escape(TENANT), (sent(60, SEARCH, x_tenant=TENANT, x_cost=0.5),)
    ),
    "order-bot": Trouble(
        "caller", "key-.*", (sent(60, "/orders", "POST", authorization="bot", x_cost=0.5),)
    ),
    "hot-url": Trouble("hot-spot", "POST /items/{item}/buy", (sent(200, "/items/1/buy", "POST"),)),
    "hot-row": Trouble("hot-spot", "POST /orders", (sent(200, "/orders", "POST", x_item=1),)),
    "slow-row": Trouble(
        "hot-spot", "POST /orders", (sent(8, "/orders", "POST", x_item=1, x_cost=0.3),)
    ),
    "poison-query": Trouble("slow-sql", "GET /search", (sent(10, SEARCH, x_cost=3),)),
    "lock-queue": Trouble("lock", r"session \d+", (CALM_LISTS, sent(60, ANY_LIST)), lock_queue),
    "locked-row": Trouble(
        "lock",
        r"session \d+",
        (sent(20, "/orders", "POST", x_item=1),),
        lambda fleet, _: idle_transaction(fleet, "UPDATE stock SET n = 5 WHERE id = 1"),
    ),
    "changed-plan": Trouble(
        "slow-sql", "SELECT .* FROM catalogue .*", (CALM_LISTS, sent(60, ANY_LIST, x_cost=2))
    ),
    "hang-ups": Trouble("slow-sql", "GET /export", (sent(10, "/export", x_cost=20, patience=0.5),)),
    "heavy-sql": Trouble(
        "slow-sql", "GET /export", (PAGE, sent(40, "/export", x_cost=-0.3)), burns=True
    ),
    "idle-holding": Trouble("idle", "GET /chat", (sent(40, "/chat"),)),
    "leak": Trouble("leak", "GET /leak", (sent(40, "/leak"),)),
    "background-tasks": Trouble(
        "slow-sql", r"POST /signup \(after response\)", (sent(40, "/signup", "POST"),)
    ),
    "avalanche": Trouble("avalanche", "GET /feed/{city}", (FEED,), in_app("avalanche")),
    "overrunning-job": Trouble("job", "job rebuild", (), in_app("job")),
    "busy-process": Trouble("busy-process", "uvicorn", (sent(45, "/render"),), per_worker=True),
    "task-worker": Trouble(
        "slow-sql", "background", (PAGE,), tasks=sent(30, "/task?cost=-1"), burns=True
    ),
    "other-program": Trouble(
        "saturated", ".*", (PAGE,), tasks=sent(30, "/task?cost=-1"), burns=True
    ),
    "pooler-routes": Trouble("slow-sql", "GET /export", (sent(30, "/export", x_cost=2),), pooler=8),
    "pooler-tasks": Trouble("slow-sql", "background", tasks=sent(30, "/task?cost=2"), pooler=8),
    "killed": Trouble("unreachable", r"\w+", (FEED,), in_database("kill", "start")),
    "frozen": Trouble("unreachable", r"\w+", (FEED,), in_database("freeze", "thaw")),
}


class Fleet(contextlib.ExitStack):
    """Workers in processes of their own, on a database that has the app's tables."""

    def __init__(self, database, driver, workers, redis=None, trouble=None):
        super().__init__()
        self.database, self.trouble, self.tasks = database, trouble, None
        self._driver, self._workers, self._redis = driver, workers, redis

    def __enter__(self):
        with contextlib.ExitStack() as started:
            trouble, server = self.trouble or Trouble("", ""), self.database
            self._folder = started.enter_context(tempfile.TemporaryDirectory())
            if trouble.pooler:
                server = started.enter_context(PgBouncer(server, trouble.pooler))
            self._settings = {"redis": self._redis, "pooler": bool(trouble.pooler)}
            self._url, self._apps = server.url(self._driver), contextlib.ExitStack()
            started.push(self._apps)
            self.restart()
            if trouble.tasks:
                guarded = trouble.kind != "saturated"
                self.tasks = self._serve("create_task_worker", url=server.url(), guarded=guarded)
            self.push(started.pop_all())
        return self

    def restart(self):
        self._apps.close()
        with ThreadPoolExecutor() as starting:
            started = starting.map(lambda _: self._serve("create_app"), range(self._workers))
            self.addresses = list(started)

    def _serve(self, factory, **settings):
        settings = json.dumps({"url": self._url, **self._settings, **settings})
        environment = {"TROUBLED": settings, "DBGUARD_JOB_DIR": self._folder}
        return self._apps.enter_context(serve(f"tests.troubled_app:{factory}", environment))[0]

    @contextlib.asynccontextmanager
    async def in_trouble(self, seconds, innocent=INNOCENT, seed=1):
        """Yields the traffic once the fault has begun."""
        web, broker = Traffic(self.addresses, 30), Traffic([self.tasks], 30)
        async with web.session, broker.session:
            await web.send_to_all("GET", "/products/1")
            if self.tasks:
                await broker.send_to_all("GET", "/task?cost=0")
            times = self._workers if self.trouble.per_worker else 1
            culprits = [replace(each, rate=each.rate * times) for each in self.trouble.streams]
            playing = asyncio.gather(
                web.run([*innocent, *culprits], seconds, seed),
                broker.run([self.trouble.tasks] if self.tasks else [], seconds, seed),
            )
            try:
                await asyncio.sleep(0)
                await web.until(FAULT_AT)
                async with self.trouble.fault(self, web):
                    yield web
            finally:
                playing.cancel()
                await asyncio.wait([playing])
                playing.exception()


async def readings(traffic, seconds=math.inf, every=0.25):
    """The time and the diagnosis, from each worker in turn, as behind a load balancer."""
    for turn in itertools.count():
        address = traffic.addresses[turn % len(traffic.addresses)]
        if (asked := monotonic() - traffic.began) > seconds:
            return
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with traffic.session.get(f"{address}/status/snapshot", headers=SIGNED) as answer:
                found = (await answer.json())["diagnosis"]
            yield asked, found
        await traffic.until(asked + every)
