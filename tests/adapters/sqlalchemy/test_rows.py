"""Which row a statement asks for, and the refusal of one that would queue for a hot row."""

import asyncio
import contextlib
import random

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.dialects.postgresql import asyncpg, psycopg

from dbguard import Overloaded
from dbguard._adapters.sqlalchemy.rows import row_of
from dbguard._admission.lane import Permit
from dbguard._admission.reclaim import Reclaimer
from tests.drivers import POSTGRESQL

stock = sa.Table(
    "hot_stock",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("n", sa.Integer),
)


def take(item, count):
    return stock.update().where(stock.c.id == item, stock.c.n >= count).values(n=stock.c.n - count)


def lock(item, _):
    return stock.select().where(stock.c.id == item).with_for_update()


def remove(item, _):
    return stock.delete().where(stock.c.id == item)


def row(statement, dialect):
    compiled = statement.compile(dialect=dialect.dialect())
    values = compiled.params
    given = [values[name] for name in compiled.positiontup] if compiled.positional else values
    return row_of(str(compiled), given)


@pytest.mark.parametrize("dialect", [asyncpg, psycopg, mysql, sqlite])
@pytest.mark.parametrize("statement", [take, lock, remove])
def test_only_the_key_tells_rows_apart(statement, dialect):
    assert row(statement(7, 1), dialect) == row(statement(7, 2), dialect) is not None
    assert row(statement(7, 1), dialect) != row(statement(8, 1), dialect)


@pytest.mark.parametrize("dialect", [asyncpg, psycopg, mysql, sqlite])
def test_the_same_goes_for_an_upsert(dialect):
    def add(item, count):
        if dialect is mysql:
            statement = mysql.insert(stock).values(id=item, n=count)
            return statement.on_duplicate_key_update(n=stock.c.n + count)
        statement = (sqlite if dialect is sqlite else postgresql).insert(stock)
        return statement.values(id=item, n=count).on_conflict_do_update(
            index_elements=["id"], set_={"n": stock.c.n + count}
        )

    assert row(add(7, 1), dialect) == row(add(7, 2), dialect) is not None
    assert row(add(7, 1), dialect) != row(add(8, 1), dialect)
    unnamed = "INSERT INTO stock VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET n = n + ?"
    assert row_of(unnamed, (7, 1)) == row_of(unnamed, (7, 2)) != row_of(unnamed, (8, 1))


def test_batches_over_different_ranges_are_different_rows():
    batch = "UPDATE stock SET n = 0 WHERE shop = ? AND id > ? AND id <= ?"
    assert row_of(batch, (1, 0, 100)) == row_of(batch, (1, 0, 100)) != row_of(batch, (1, 100, 200))


@pytest.mark.parametrize(
    "text",
    [
        "UPDATE stock SET n = 0",
        "UPDATE stock SET n = 0 WHERE n < 0",
        "UPDATE stock SET n = 0 WHERE id = 1 OR random() < 0.5",
        "UPDATE stock SET n = 0 WHERE id = (SELECT min(id) FROM stock)",
        "SELECT id FROM jobs WHERE state = 'new' LIMIT 1 FOR UPDATE SKIP LOCKED",
        "UPDATE stock SET n = 0 WHERE id = ?",
        "INSERT INTO stock (id, n) VALUES (1, 1), (2, 1) ON CONFLICT (id) DO UPDATE SET n = 0",
        "INSERT INTO stock (id, n) VALUES (next_id(), 1) ON CONFLICT (id) DO UPDATE SET n = 0",
        f"UPDATE stock SET n = 0 WHERE id = {'1' * 5000}",
    ],
)
def test_an_unclear_statement_names_no_row(text):
    assert row_of(text, ()) is None


@pytest.mark.real_time
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg2", "pymysql", "asyncmy"])
@pytest.mark.parametrize("stored_before", [False, True])
async def test_each_buyer_of_a_hot_row_is_served_or_stores_nothing(
    open_shop, server, driver, stored_before
):
    server.execute("DROP TABLE IF EXISTS hot_stock")
    server.execute("CREATE TABLE hot_stock (id int PRIMARY KEY, n int)")
    server.execute(f"INSERT INTO hot_stock VALUES {', '.join(f'({n}, 9999)' for n in range(999))}")
    shop, chance = open_shop(server.url(driver), size=8), random.Random(1)
    sleep = "SELECT pg_sleep(0.04)" if driver in POSTGRESQL else "SELECT SLEEP(0.04)"

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order(body: dict):
        def buy(connection):
            connection.execute(take(body["own"], 1))
            if stored_before:
                connection.commit()
            connection.execute(take(body["item"], 1))
            connection.exec_driver_sql(sleep)
            connection.commit()

        await shop.run(buy)

    def post(n, item):
        body, headers = {"own": n, "item": item}, {"authorization": str(n)}
        return asyncio.create_task(shop.post("/orders", json=body, headers=headers))

    hot, others = {}, []
    for n in range(1, 100 if stored_before else 900):
        hot[n] = post(n, 0)
        if n % 4 == 0:
            others.append(post(chance.randrange(900, 950), chance.randrange(950, 999)))
        await asyncio.sleep(0.02)
        if sum(each.done() and each.result().status_code == 503 for each in hot.values()) > 10:
            break
    answers = {n: (await request).status_code for n, request in hot.items()}
    assert {answer.status_code for answer in await asyncio.gather(*others)} == {200}
    assert set(answers.values()) == ({200} if stored_before else {200, 503})
    left = dict(server.execute("SELECT id, n FROM hot_stock"))
    assert {n: 200 if left[n] < 9999 else 503 for n in answers} == answers
    assert 9999 - left[0] == list(answers.values()).count(200)


@pytest.mark.real_time
@pytest.mark.parametrize("driver", ["asyncpg", "pymysql"])
@pytest.mark.parametrize(
    ("then", "stored"), [("commit", 0), ("write", 0), ("roll back", 1), ("leave savepoint", 2)]
)
async def test_a_refusal_that_is_caught_spoils_its_transaction(
    open_shop, server, driver, monkeypatch, then, stored
):
    server.execute("DROP TABLE IF EXISTS hot_stock")
    server.execute("CREATE TABLE hot_stock (id int PRIMARY KEY, n int)")
    shop = open_shop(server.url(driver))
    monkeypatch.setattr(Reclaimer, "locks", lambda *_: True)
    monkeypatch.setattr(Permit, "caller", property(lambda _: 1, lambda *_: None))

    def buy(connection):
        connection.execute(stock.insert().values(id=1))
        inner = connection.begin_nested() if then == "leave savepoint" else contextlib.nullcontext()
        with contextlib.suppress(Overloaded), inner:
            connection.execute(take(0, 1))
        if then == "roll back":
            connection.rollback()
        if then != "commit":
            connection.execute(stock.insert().values(id=2))
        connection.commit()

    @shop.app.post("/orders")
    async def order():
        await shop.run(buy)

    assert (await shop.post("/orders")).status_code == (200 if stored else 503)
    assert len(server.execute("SELECT id FROM hot_stock")) == stored
