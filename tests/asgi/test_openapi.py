"""A guarded FastAPI app's schema says that its routes can answer 503."""

import pytest
from fastapi import APIRouter, FastAPI
from fastapi.openapi.models import OpenAPI

from dbguard import GuardMiddleware, testing
from tests.support import client, lifespan


@pytest.fixture
def guard(new_guard, sync_engine):
    return new_guard(sync_engine())


def shop():
    app, router, mounted = FastAPI(), APIRouter(), FastAPI()
    app.post("/orders")(lambda: "ordered")
    app.get("/own", responses={503: {"description": "Closed"}})(lambda: 1)
    app.get("/range", responses={"5XX": {"description": "Broken"}})(lambda: 1)
    router.get("/items/{item}")(lambda item: item)
    app.include_router(router)
    mounted.get("/page")(lambda: 1)
    app.mount("/v2", mounted)
    return app


def refusal(schema, path, method="get"):
    return schema["paths"][path][method]["responses"].get("503")


@pytest.mark.parametrize("wiring", ["added", "wrapped"])
async def test_each_operation_lists_the_503_that_it_can_get(guard, wiring):
    served = app = shop()
    if wiring == "added":
        app.add_middleware(GuardMiddleware, guard=guard)
    else:
        served = GuardMiddleware(app, guard)
    async with client(served) as http:
        schema, mounted = [(await http.get(f"{x}/openapi.json")).json() for x in ("", "/v2")]
        with testing.degraded(guard, "/items/*"):
            refused = await http.get("/items/1")
    OpenAPI.model_validate(schema)
    listed = refusal(schema, "/items/{item}")
    assert listed == refusal(schema, "/orders", "post") == refusal(mounted, "/page")
    [header] = listed["headers"]
    assert (refused.status_code, refused.headers[header].isdigit()) == (503, True)
    assert refusal(schema, "/own") == {"description": "Closed"}
    assert refusal(schema, "/range") is None


async def test_the_apps_own_schema_function_is_kept_and_put_back(guard):
    app = shop()
    made = {**app.openapi(), "x-team": "shop"}
    made["paths"]["/orders"]["summary"] = "Not an operation"
    app.openapi = own = lambda: made
    app.add_middleware(GuardMiddleware, guard=guard)
    async with lifespan(app):
        assert (app.openapi()["x-team"], bool(refusal(app.openapi(), "/orders", "post"))) == (
            "shop",
            True,
        )
    guard.close()
    assert (app.openapi, refusal(made, "/orders", "post")) == (own, None)


@pytest.mark.parametrize("mode", ["off", "enforce"])
async def test_the_schema_is_as_before_without_the_guard(new_guard, sync_engine, mode):
    app, guard = shop(), new_guard(sync_engine(), mode=mode)
    app.add_middleware(GuardMiddleware, guard=guard)
    async with lifespan(app):
        assert (app.openapi() == shop().openapi()) == (mode == "off")
    guard.close()
    assert (app.openapi(), vars(app).get("openapi")) == (shop().openapi(), None)
