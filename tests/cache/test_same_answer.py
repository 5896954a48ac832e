"""Any unmarked answer is one that the plain app could have given that caller, within `ttl` and
since the last invalidation. Only an overload gives a marked one. The plain app is the oracle."""

import asyncio
import contextlib
import contextvars
import itertools
import tempfile
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Cookie, Depends, FastAPI, Header, Response
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry
from sqlalchemy.orm import Session

from dbguard import Guard, GuardMiddleware, Public, testing
from tests.support import client, lifespan, settled

pytestmark = pytest.mark.real_time

TTL = 600
TENANTS, ITEMS = ("north", "south"), (1, 2)
CALLERS = [
    {"x-tenant": tenant, "x-user": user, "cookie": f"currency={currency}"}
    for tenant, (user, currency) in itertools.product(TENANTS, [("ann", "EUR"), ("bob", "USD")])
]
PATHS = ("page", "composed", "mine", "nested", "by-context", "by-global")
stock = sa.Table("stock", sa.MetaData(), sa.Column("item"), sa.Column("n"), schema="tenant")
tenant = contextvars.ContextVar("tenant")


def make_app(engine, guard):
    """Without a guard, the decorators are left out."""
    app, chosen = FastAPI(), {}
    cached = guard.cached if guard else lambda *_, **__: lambda function: function
    protect = guard.protect if guard else lambda **_: lambda function: function
    if guard:
        app.add_middleware(GuardMiddleware, guard=guard)

    @app.middleware("http")
    async def pick_tenant(request, call_next):
        tenant.set(chosen.update(name=request.headers["x-tenant"]) or chosen["name"])
        return await call_next(request)

    def new_session(name=None):
        schemas = {"tenant": name or tenant.get()}
        return Session(engine.execution_options(schema_translate_map=schemas))

    def session():
        with new_session() as db:
            yield db

    def user(x_user: Annotated[str, Header()]):
        return SimpleNamespace(name=x_user)

    def read(db, item):
        if (n := db.scalar(sa.select(stock.c.n).where(stock.c.item == item))) is None:
            raise LookupError
        return n

    @app.exception_handler(LookupError)
    def gone(*_):
        return Response(status_code=410)

    Db = Annotated[Session, Depends(session)]

    @cached(TTL, per=None, stale=2 * TTL, tags="item:{item}")
    def count(db: Session, item: int) -> int:
        return read(db, item)

    @cached(TTL, per=None, fallback="some left")
    def label(db: Session, item: int) -> str:
        return f"{count(db, item)} left"

    @cached(TTL, tags="item:{item}")
    def by_context(item: int) -> int:
        with new_session() as db:
            return read(db, item)

    @app.get("/by-global/{item}")
    @cached(TTL, per=lambda: chosen["name"], tags="item:{item}")
    def by_global(item: int) -> int:
        with new_session(chosen["name"]) as db:
            return read(db, item)

    @app.get("/page/{item}")
    @protect(cache=Public(TTL, tags="item:{item}"), fallback=[])
    def page(item: int, db: Db, currency: Annotated[str, Cookie()]):
        return read(db, item), currency

    @app.get("/composed/{item}")
    @protect(cache=Public(TTL))
    def composed(item: int, db: Db):
        return label(db, item)

    @app.get("/mine/{item}")
    @cached(TTL, key="{user.name}", tags="item:{item}")
    def mine(item: int, db: Db, user: Annotated[object, Depends(user)]) -> list[int | str]:
        return [read(db, item), user.name]

    @app.get("/nested/{item}")
    def nested(item: int, db: Db):
        return label(db, item)

    app.get("/by-context/{item}")(by_context)

    @app.post("/{item}")
    def write(item: int, n: int, commit: bool, invalidate: str, db: Db):
        """A stock of none deletes the row. Answers with what its own transaction sees."""
        db.execute(stock.delete().where(stock.c.item == item))
        if n:
            db.execute(stock.insert().values(item=item, n=n))
        if guard and invalidate == "on commit":
            guard.invalidate_on_commit(db, f"item:{item}")
        if guard and invalidate == "too soon":
            guard.invalidate(f"item:{item}")
        seen = n and label(db, item)
        db.commit() if commit else db.rollback()
        if guard and invalidate == "too late":
            guard.invalidate_on_commit(db, f"item:{item}")
        return seen

    return app


def new_engine(folder):
    engine = sa.create_engine(f"sqlite:///{folder}/main.db")

    @sa.event.listens_for(engine, "connect")
    def attach(connection, _):
        for name in TENANTS:
            connection.execute(f"ATTACH '{folder}/{name}.db' AS {name}")
            connection.execute(f"PRAGMA {name}.synchronous = OFF")

    with engine.begin() as db:
        for n, name in enumerate(TENANTS, 1):
            db.exec_driver_sql(
                f"CREATE TABLE IF NOT EXISTS {name}.stock AS "
                f"SELECT 1 AS item, {n}00 AS n UNION SELECT 2, {n}50"
            )
    return engine


class World:
    def __init__(self, plain, workers, guards, outcomes):
        self.plain, self.workers, self.guards, self.outcomes = plain, workers, guards, outcomes
        self.now = 0
        self.former = defaultdict(list)
        """By item: the answers that were right, for whom, and until when."""

    async def read(self, worker, path, item, caller, overloaded):
        url, worker = f"/{path}/{item}", worker % len(self.workers)
        right = answer(await self.plain.get(url, headers=caller))
        with testing.exhausted(self.guards[worker]) if overloaded else contextlib.nullcontext():
            got = await self.workers[worker].get(url, headers=caller)
        since = [at for *what, at in self.former[item] if what == [url, caller, answer(got)]]
        if mark := got.headers.get("x-dbguard"):
            # A stale copy is an answer that this caller could have had since the last invalidation.
            assert overloaded
            assert mark != "stale" or answer(got) == right or since
            return
        assert answer(got) == right or (since and self.now - max(since) <= TTL)
        self.outcomes[path] += overloaded  # Only the cache can have answered.

    async def read_everything(self, worker, item, overloaded):
        for path, caller in itertools.product(PATHS, CALLERS):
            await self.read(worker, path, item, caller, overloaded)

    async def write(self, worker, item, caller, n, commit, invalidate):
        for path, each in itertools.product(PATHS, CALLERS) if commit else ():
            url = f"/{path}/{item}"
            right = answer(await self.plain.get(url, headers=each))
            self.former[item].append((url, each, right, self.now))
        query = {"n": n, "commit": commit, "invalidate": invalidate}
        http = self.workers[worker % len(self.workers)]
        got = await http.post(f"/{item}", params=query, headers=caller)
        assert got.json() == (n and f"{n} left")
        if commit and invalidate:
            self.former[item].clear()

    async def wait(self, seconds):
        self.now += seconds
        for guard in self.guards:
            await asyncio.to_thread(testing.advance, guard, seconds)


def answer(response):
    return response.status_code, response.content


WORKER, ITEM, CALLER = st.integers(0, 2), st.sampled_from(ITEMS), st.sampled_from(CALLERS)
WAYS = st.sampled_from(["on commit", "too soon", "too late", ""])
STEPS = st.one_of(
    st.tuples(st.just("read"), WORKER, st.sampled_from(PATHS), ITEM, CALLER, st.booleans()),
    st.tuples(st.just("read_everything"), WORKER, ITEM, st.booleans()),
    st.tuples(st.just("write"), WORKER, ITEM, CALLER, st.integers(0, 5), st.booleans(), WAYS),
    st.tuples(st.just("wait"), st.sampled_from([6, 300, 500, 601])),
)


async def play(steps, workers, options, outcomes):
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        clients, guards = [], []
        for number in range(1 + workers):
            stack.callback((engine := new_engine(folder)).dispose)
            guard = None
            if number:
                name = folder.rpartition("/")[2]
                guard = Guard(
                    engine, name=name, per=tenant.get, registry=CollectorRegistry(), **options
                )
                stack.callback(guard.close)
                guards.append(guard)
            await stack.enter_async_context(lifespan(app := make_app(engine, guard)))
            clients.append(await stack.enter_async_context(client(app)))
        world = World(clients[0], clients[1:], guards, outcomes)
        ending = [("read_everything", 1, 1, overloaded) for overloaded in (False, True)]
        for name, *arguments in [("read_everything", 1, 1, False), *steps, *ending]:
            await getattr(world, name)(*arguments)
        await settled(*guards)  # A refresh must not outlast its engine.


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_the_cache_gives_what_the_plain_app_could_have(store, workers):
    outcomes = Counter()

    @settings(max_examples=6, phases=[Phase.generate])  # Shrinking would take minutes.
    @given(st.lists(STEPS, min_size=8, max_size=20))
    def check(steps):
        asyncio.run(play(steps, workers, store, outcomes))

    check()
    assert {path for path, hits in outcomes.items() if hits} == set(PATHS)
