"""uvicorn app:app"""

import contextlib
import os

from litestar import Litestar, get, post
from litestar.response.base import ASGIResponse
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Guard, Overloaded

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db"))
guard = Guard(engine, redis=os.environ.get("REDIS_URL"))


def lanes(app):
    """A lane for each route. It ends with the answer, so no background task is refused."""

    async def in_lane(scope, receive, send):
        name = f"{scope.get('method', 'WS')} {scope['path_template']}"
        tier, client = scope["route_handler"].opt.get("tier"), scope.get("client")

        async def answer(message):
            await lane.aclose()
            await send(message)

        try:
            async with contextlib.AsyncExitStack() as lane:
                await lane.enter_async_context(guard.lane(name, tier, client and client[0]))
                await app(scope, receive, answer)
        except Overloaded:
            if scope["type"] != "http":
                raise
            await ASGIResponse(status_code=503, headers={"retry-after": "2"})(scope, receive, send)

    return in_lane


def pass_on(request, refusal):
    """Only the lane knows whether something was stored, and so whether 503 would be true."""
    raise refusal


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    yield
    await engine.dispose()


@post("/orders/{city:str}", tier="critical")
async def order(city: str) -> None:
    async with engine.begin() as connection:
        await connection.execute(text("INSERT INTO orders VALUES (:city)"), {"city": city})


@get("/sales/{city:str}", tier="protected")
async def sales(city: str) -> dict[str, int]:
    query = text("SELECT count(*) FROM orders WHERE city = :city")
    async with engine.connect() as connection:
        return {"orders": await connection.scalar(query, {"city": city})}


app = Litestar(
    [order, sales],
    middleware=[lanes],
    exception_handlers={Overloaded: pass_on},
    lifespan=[lifespan],
)
