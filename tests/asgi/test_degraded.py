"""What callers see when the gate refuses."""

import asyncio
import datetime

import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from starlette.middleware.cors import CORSMiddleware

from dbguard import GuardMiddleware, Overloaded, Public, testing
from dbguard._core.context import BACKGROUND
from tests.support import ONE, client, gate_of, held, until, waiting


async def refused(shop, method="GET", path="/page", **options):
    async with shop.exhausted():
        return await shop.client.request(method, path, **options)


async def test_a_refusal_is_a_503_that_reveals_nothing(shop):
    shop.app.get("/page")(shop.query)
    async with shop.exhausted():
        responses = await asyncio.gather(*(shop.get("/page") for _ in range(40)))
    assert {response.status_code for response in responses} == {503}
    assert len({int(response.headers["retry-after"]) for response in responses}) > 1
    response = responses[0]
    assert response.headers["x-dbguard"] == "refused"
    assert response.headers["cache-control"] == "no-store"
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == 503
    assert "shop" not in response.text
    assert shop.requests("GET /page", "refused") == 40


async def test_critical_and_databaseless_routes_do_not_notice(shop):
    shop.app.post("/orders")(shop.query)
    shop.app.get("/health")(lambda: "ok")
    shop.guard.critical("POST /orders")
    async with shop.exhausted():
        assert (await shop.post("/orders")).json() == 1
        assert (await shop.get("/health")).json() == "ok"


async def by_request(request):
    return {"n": request.path_params["n"], "on": datetime.date(2027, 1, 1)}


@pytest.mark.parametrize(
    ("fallback", "status", "text"),
    [
        ([], 200, "[]"),
        (None, 200, "null"),
        (HTMLResponse("<p>", 202, {"cache-control": "max-age=9"}), 202, "<p>"),
        (lambda request: request.query_params["q"], 200, '"<b>"'),
        (lambda request: Response("made", 404), 404, "made"),
        (by_request, 200, '{"n":7,"on":"2027-01-01"}'),
    ],
)
async def test_fallbacks(shop, fallback, status, text):
    shop.app.get("/page/{n:int}")(shop.query)
    shop.guard.protect("/page/{n}", fallback=fallback, fallback_is_public=True, wait=0)
    for _ in range(2):
        response = await refused(shop, path="/page/7?q=<b>")
        assert (response.status_code, response.text) == (status, text)
        assert response.headers["x-dbguard"] == "fallback"
        assert response.headers["cache-control"] == "no-store"
    assert "x-dbguard" not in (await shop.get("/page/7")).headers


@pytest.mark.parametrize("patterns", [(), ("GET /orders/{n}",)])
def test_a_fallback_function_must_be_declared_public(new_guard, patterns):
    def orders(n: int, token: str): ...

    with pytest.raises(ValueError, match=r"fallback of .*orders.*fallback_is_public=True"):
        new_guard().protect(*patterns, fallback=by_request)(orders)


async def test_a_fallback_function_goes_with_the_public_cache_that_allowed_it(shop):
    shop.app.get("/a/open")(shop.query)
    shop.guard.protect("/a/*", cache=Public(60), fallback=lambda request: "made")
    await shop.get("/docs")
    shop.app.get("/a/later", dependencies=[Depends(HTTPBearer())])(shop.query)
    with testing.degraded(shop.guard, "/a/*"):
        assert (await shop.get("/a/open")).json() == "made"
        assert (await shop.get("/a/later")).status_code == 503


async def test_a_sign_in_that_commits_does_not_cost_a_read_its_fallback(shop):
    @shop.app.middleware("http")
    async def sign_in(request, call_next):
        async with shop.engine.begin() as connection:
            await connection.execute(sa.text("CREATE TABLE last_used AS SELECT 1"))
        async with shop.exhausted():
            return await call_next(request)

    shop.app.get("/page")(shop.guard.protect(fallback=[])(shop.query))
    response = await shop.get("/page")
    assert (response.json(), response.headers["x-dbguard"]) == ([], "fallback")


async def test_a_fallback_that_fails_gives_a_503_and_one_log_line(shop, caplog):
    shop.app.get("/page")(shop.query)
    shop.guard.protect(
        "/page", fallback=lambda request: {}["secret"], fallback_is_public=True, wait=0
    )
    assert [(await refused(shop)).status_code for _ in range(3)] == [503] * 3
    assert caplog.text.count("fallback function failed (KeyError at") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize(("pattern", "status"), [("/page", 503), ("POST /page", 200)])
async def test_a_fallback_answers_a_post_only_where_named(shop, pattern, status):
    @shop.app.api_route("/page", methods=["GET", "POST"])
    async def search(terms: dict):
        await shop.query()

    async def echo(request):
        return await request.json()

    shop.guard.protect(pattern, fallback=echo, fallback_is_public=True, wait=0)
    await shop.post("/page", json={})
    response = await refused(shop, "POST", json={"q": 1})
    assert response.status_code == status
    assert status == 503 or response.json() == {"q": 1}


@pytest.mark.parametrize("refusal", [{"busy": True}, lambda _: JSONResponse({"busy": True}, 200)])
async def test_the_503_body_can_be_replaced(shop, refusal):
    app = FastAPI()
    app.add_middleware(GuardMiddleware, guard=shop.guard, refusal=refusal)
    app.get("/page")(shop.guard.protect(wait=0)(shop.query))
    async with client(app) as http, shop.exhausted():
        response = await http.get("/page")
    assert (response.status_code, response.json()) == (503, {"busy": True})
    assert "retry-after" in response.headers


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("habit", ["400", "500", "wrap", "handler", "group", "middleware"])
async def test_an_error_that_follows_a_refusal_is_replaced(shop, habit, outside):
    app = FastAPI()

    @app.get("/page")
    async def page():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(shop.query())
        except Exception as error:
            if habit.isdigit():
                raise HTTPException(int(habit), str(error)) from None
            if habit == "wrap":
                raise LookupError from error
            raise

    if habit == "handler":
        app.add_exception_handler(Exception, lambda *_: Response("oops", 500))
    if habit == "middleware":
        app.middleware("http")(lambda request, call_next: call_next(request))
    if outside:
        app = GuardMiddleware(app, shop.guard)
    else:
        app.add_middleware(GuardMiddleware, guard=shop.guard)
    shop.guard.protect("/page", fallback=[], wait=0)
    async with client(app) as http, shop.exhausted():
        response = await http.get("/page")
    assert (response.status_code, response.json()) == (200, [])


async def test_the_apps_own_fallback_is_passed_on_and_marked(shop):
    @shop.app.get("/page")
    @shop.guard.protect(fallback="ours", wait=0)
    async def page(response: Response):
        response.headers["cache-control"] = "max-age=60"
        try:
            return await shop.query()
        except Overloaded:
            return "theirs"

    response = await refused(shop)
    assert response.json() == "theirs"
    assert response.headers["cache-control"] == "no-store"
    assert response.headers["x-dbguard"] == "fallback"


async def test_a_fallback_never_hides_a_bug(shop):
    @shop.app.get("/page")
    @shop.guard.protect(fallback=[], wait=0)
    async def page():
        try:
            async with shop.engine.connect() as connection:
                await connection.execute(sa.text("SELECT * FROM missing"))
        except Overloaded:
            pass
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        await refused(shop)
    for _ in range(10):
        with pytest.raises(sa.exc.OperationalError, match="no such table"):
            await shop.get("/page")
    assert all(lane.breaker.closed for lane in gate_of(shop.engine).lanes.values())
    assert shop.requests("GET /page", "failed") == 11


async def test_nothing_is_replaced_once_the_response_has_started(shop):
    async def parts():
        yield "first"
        yield str(await shop.query())

    shop.app.get("/page")(lambda: StreamingResponse(parts()))
    shop.guard.protect("/page", fallback=[], wait=0)
    async with client(shop.app, raise_app_exceptions=False) as http, shop.exhausted():
        assert (await http.get("/page")).text == "first"
        # The route is now known to need a connection, so the next request is refused in time.
        assert (await http.get("/page")).json() == []
    assert (await shop.get("/page")).text == "first1"


@pytest.mark.parametrize("how", ["commit", "autocommit", "raw", "text"])
async def test_a_request_that_has_committed_is_never_refused(shop, how):
    committed, go_on = asyncio.Event(), asyncio.Event()

    def write(connection):
        if how == "autocommit":
            connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.execute(sa.text("CREATE TABLE t (n int)"))
        connection.execute(sa.text("INSERT INTO t VALUES (1)"))
        if how == "text":
            connection.execute(sa.text("commit"))
        elif how != "autocommit":
            (connection.connection if how == "raw" else connection).commit()

    @shop.app.post("/page")
    @shop.guard.protect(wait=0)
    async def create():
        async with shop.engine.connect() as connection:
            await connection.run_sync(write)
        committed.set()
        await go_on.wait()
        return await shop.query()

    request = asyncio.create_task(shop.post("/page"))
    await committed.wait()
    async with shop.exhausted():
        go_on.set()
        await until(lambda: waiting(shop.engine) or request.done())
    assert (await request).json() == 1


async def test_a_commit_on_the_way_out_keeps_the_apps_own_answer(shop):
    async def transaction():
        async with shop.engine.begin() as connection:
            yield connection

    @shop.app.post("/page", dependencies=[Depends(transaction)])
    @shop.guard.protect(wait=0)
    async def create():
        async with shop.exhausted():
            with pytest.raises(Overloaded):
                await shop.query()
        return Response("partly done", 409)

    response = await shop.post("/page")
    assert (response.status_code, response.text) == (409, "partly done")


async def test_an_open_breaker_does_not_touch_a_transaction(shop):
    @shop.app.post("/page")
    async def create():
        async with shop.engine.begin() as connection:
            await connection.execute(sa.text("CREATE TABLE t (n int)"))
            gate = gate_of(shop.engine)
            for breaker in (gate.breaker, *(lane.breaker for lane in gate.lanes.values())):
                for _ in range(5):
                    breaker.failed(0, shop.guard._components.clock(), "down")
                assert not breaker.closed
            async with connection.begin_nested() as savepoint:
                await connection.execute(sa.text("INSERT INTO t VALUES (1)"))
                await savepoint.rollback()
            await connection.execute(sa.text("INSERT INTO t VALUES (2)"))

    assert (await shop.post("/page")).status_code == 200
    async with shop.engine.connect() as connection:
        assert (await connection.scalars(sa.text("SELECT n FROM t"))).all() == [2]


@pytest.mark.parametrize("where", ["inside", "outside", "mounted"])
async def test_a_fallback_has_cors_headers(shop, where):
    app, sub = FastAPI(), FastAPI()
    cors = {"allow_origins": ["http://a"]}
    if where != "outside":
        (sub if where == "mounted" else app).add_middleware(CORSMiddleware, **cors)
    app.add_middleware(GuardMiddleware, guard=shop.guard)
    if where == "outside":
        app.add_middleware(CORSMiddleware, **cors)
    sub.get("/page")(shop.guard.protect(fallback=[], wait=0)(shop.query))
    app.mount("/sub", sub)
    async with client(app) as http, shop.exhausted():
        for origin, allowed in (("http://a", ["http://a"]), ("http://b", [])):
            response = await http.get("/sub/page", headers={"origin": origin})
            assert response.headers.get_list("access-control-allow-origin") == allowed
            assert response.headers["x-dbguard"] == "fallback"


async def test_background_tasks_wait_and_leave_the_reserve_alone(shop):
    done = []

    async def chore():
        done.append(await shop.query())

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order(background: BackgroundTasks):
        background.add_task(chore)

    async with shop.exhausted():
        request = asyncio.create_task(shop.post("/orders"))
        await until(lambda: waiting(shop.engine))
        assert not done
    await request
    assert done == [1]


async def test_a_task_that_outlives_its_request_is_background_work(shop):
    tasks, finish = [], asyncio.Event()

    async def chore():
        async with shop.engine.connect():
            await finish.wait()

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order():
        answer = await asyncio.gather(shop.query())
        tasks.append(asyncio.create_task(chore()))
        return answer

    for _ in range(20):
        assert (await shop.post("/orders")).json() == [1]
    assert held(shop.engine) <= 4
    finish.set()
    await asyncio.gather(*tasks)


async def test_a_task_is_not_refused_after_its_request_has_ended(shop, clock):
    tasks = []

    @shop.app.get("/page")
    async def page():
        tasks.append(asyncio.create_task(shop.query()))
        await until(lambda: waiting(shop.engine))

    async with shop.exhausted():
        await shop.get("/page")
        clock.skip(20)
        await until(lambda: BACKGROUND in gate_of(shop.engine).lanes)
    assert await tasks[0] == 1


async def test_streams_that_hold_connections_are_capped_and_named(shop):
    finish = asyncio.Event()

    @shop.app.get("/chat")
    async def chat(request: Request):
        connection = await shop.engine.connect()

        async def parts():
            await finish.wait()
            yield str(await connection.scalar(ONE))
            await connection.close()

        return StreamingResponse(parts())

    shop.app.get("/cheap")(shop.query)
    chats = [asyncio.create_task(shop.get("/chat")) for _ in range(6)]
    await until(lambda: any(chat.done() for chat in chats))
    assert (await shop.get("/cheap")).json() == 1
    labels = {"guard": "default", "engine": "shop.db", "lane": "GET /chat"}
    assert shop.registry.get_sample_value("dbguard_connections_held", labels) == 4
    finish.set()
    assert sorted([(await chat).status_code for chat in chats]) == [200] * 4 + [503] * 2


@pytest.mark.parametrize("needed", [True, False])
async def test_an_open_breaker_spares_an_app_that_is_known_to_need_the_database(
    shop, clock, needed
):
    entered = []

    @shop.app.get("/page")
    async def page(query: bool = True):
        entered.append(1)
        return query and await shop.query()

    await shop.get("/page", params={"query": needed})
    clock.stop()
    breaker = gate_of(shop.engine).breaker
    for _ in range(5):
        breaker.failed(clock(), clock(), "down")
    answers = [await shop.get("/page") for _ in range(30)]
    assert {(a.status_code, "retry-after" in a.headers) for a in answers} == {(503, True)}
    assert (len(entered), shop.requests("GET /page", "refused")) == (1 if needed else 31, 30)
    clock.skip(1)
    assert (await shop.get("/page")).json() == 1
