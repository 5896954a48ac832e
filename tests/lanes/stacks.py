"""Checks of the wiring in `integrations`. Each runs in a process of its own, since these frameworks
configure logging and start threads."""

# ruff: noqa: PLC0415

import contextlib
import logging
import sys
import time

from sqlalchemy import text

from dbguard import Overloaded, testing

INSERT = text("INSERT INTO orders VALUES ('oslo')")


def lanes(guard, **options):
    return {(lane.name, lane.tier) for lane in guard.snapshot(**options).lanes}


def check_routes(guard, client, parameter):
    assert client.get("/sales/oslo").status_code == 200
    with testing.exhausted(guard):
        refused = client.get("/sales/oslo")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
        assert client.post("/orders/oslo").status_code == 201
    expected = {(f"GET /sales/{parameter}", "protected"), (f"POST /orders/{parameter}", "critical")}
    assert expected <= lanes(guard), lanes(guard)
    with testing.degraded(guard, f"POST /orders/{parameter}"):
        assert client.post("/orders/oslo").status_code == 503
    assert client.post("/half").status_code == 500
    assert client.get("/nowhere").status_code == 404


def flask():
    from werkzeug.exceptions import HTTPException

    from integrations.flask_app.app import app, db, guard

    @app.post("/half")
    def half():
        db.session.execute(INSERT)
        db.session.commit()
        raise Overloaded

    @app.errorhandler(Exception)
    def anything(error):
        return "handled", error.code if isinstance(error, HTTPException) else 500

    check_routes(guard, app.test_client(), "<city>")
    assert app.test_client().post("/half").text == "handled"
    assert app.test_client().get("/sales/oslo").json == {"orders": 3}


def litestar():
    from litestar import Response, get, post
    from litestar.background_tasks import BackgroundTask
    from litestar.testing import TestClient

    from integrations.litestar_app.app import app, engine, guard

    async def write():
        async with engine.begin() as connection:
            await connection.execute(INSERT)

    @post("/half")
    async def half() -> None:
        await write()
        raise Overloaded

    @get("/visit", tier="protected")
    async def visit() -> Response:
        return Response("", background=BackgroundTask(write))

    @get("/handled", tier="protected", exception_handlers={Exception: lambda *_: Response("own")})
    async def handled(bug: bool) -> None:
        await (write() if not bug else None)

    app.register(handled)
    app.register(half)
    app.register(visit)
    with TestClient(app) as client:
        check_routes(guard, client, "{city}")
        with testing.exhausted(guard):
            assert client.get("/visit").status_code == 200
            assert client.get("/handled?bug=0").status_code == 503
            assert client.get("/handled?bug=1").text == "own"
        assert client.get("/sales/oslo").json() == {"orders": 3}


def strawberry():
    from fastapi.testclient import TestClient

    from integrations.strawberry_app.app import app, guard

    query = 'query Q { a: sales(city: "oslo") ...F } fragment F on Query { b: sales(city: "") }'
    logged = []
    logging.getLogger("strawberry.execution").addFilter(logged.append)
    with TestClient(app) as client:
        assert client.post("/graphql", json={"query": query}).json() == {"data": {"a": 0, "b": 0}}
        with testing.exhausted(guard):
            order = client.post("/graphql", json={"query": 'mutation { order(city: "oslo") }'})
            assert order.json() == {"data": {"order": True}}
            by_post = client.post("/graphql", json={"query": query})
            by_get = client.get("/graphql", params={"query": query})
        for refused in (by_post, by_get):
            assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
            assert refused.headers.get("x-dbguard") != "fallback"
        assert by_post.json()["errors"][0]["message"] == "The service is busy."
        assert logged == []
        assert client.post("/graphql", json={"query": query}).json() == {"data": {"a": 1, "b": 0}}
        assert lanes(guard) - {("background", "background")} == {
            ("Query.sales", "protected"),
            ("Mutation.order", "critical"),
        }


def strawberry_def():
    import strawberry
    from fastapi.testclient import TestClient
    from sqlalchemy import create_engine
    from strawberry.fastapi import GraphQLRouter

    from integrations.strawberry_app.app import Lanes, Schema, app, guard

    guard.attach(engine := create_engine("sqlite:///sync.db"))

    @strawberry.type
    class Query:
        @strawberry.field
        def one(self) -> int:
            with engine.connect() as connection:
                return connection.scalar(text("SELECT 1"))

    app.include_router(GraphQLRouter(Schema(Query, extensions=[Lanes])), prefix="/sync")
    with TestClient(app) as client:
        answer = client.post("/sync", json={"query": "{ one __typename }"})
        assert answer.json() == {"data": {"one": 1, "__typename": "Query"}}
        assert ("Query.one", "protected") in lanes(guard)
        with testing.exhausted(guard):
            assert client.post("/sync", json={"query": "{ one }"}).status_code == 503


def users():
    from fastapi.testclient import TestClient

    from integrations.fastapi_users.app import app, guard

    def signed_in(name):
        account = {"name": name, "password": "secret"}
        assert client.post("/users", json=account).status_code == 201
        token = client.post("/sign-in", json=account).json()["token"]
        return {"headers": {"authorization": f"Bearer {token}"}}

    with TestClient(app) as client:
        ann, bob = signed_in("ann@acme"), signed_in("bob@zenith")
        assert client.post("/sign-in", json={"name": "ann@acme", "password": ""}).status_code == 401
        assert client.get("/purchases", headers={"authorization": "Bearer x"}).status_code == 401
        assert [client.get("/purchases", **user).json() for user in (ann, bob)] == [[], []]
        assert client.post("/purchases/tea", **ann).status_code == 201
        assert client.get("/purchases", **ann).json() == ["tea"]
        with testing.exhausted(guard):  # Both are cached.
            assert [client.get("/purchases", **user).json() for user in (ann, bob)] == [["tea"], []]
        guard.controls.degrade(caller="acme")
        assert [client.get("/purchases", **user).status_code for user in (ann, bob)] == [503, 200]


def celery():
    """Beside a real worker, which has forked."""
    from tasks import export, guard

    from tests.lanes.celery_tasks import flaky

    @contextlib.contextmanager
    def degraded_in_fleet(name):
        guard.lane(name, "background")
        guard.controls.degrade(name)
        yield
        guard.controls.restore(name)

    assert export.delay("oslo").get(60) == "exported oslo"
    while ("task tasks.export", "background") not in lanes(guard, fleet=True):
        time.sleep(0.05)
    with degraded_in_fleet("task tasks.export"):
        state = "SUCCESS"
        while state == "SUCCESS":  # Until the control has reached the worker.
            task = export.delay("rome")
            while (state := task.state) == "PENDING":
                time.sleep(0.05)
        assert state == "RETRY"
    assert task.get(60) == "exported rome"

    with degraded_in_fleet("task tests.lanes.celery_tasks.flaky"):
        state = "FAILURE"
        while state != "RETRY" or "degraded" not in str(task.result):
            task = flaky.delay()
            while (state := task.state) == "PENDING":
                time.sleep(0.05)
    assert str(task.get(60, propagate=False)) == "tried 0 1 2"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
