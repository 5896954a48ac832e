"""uvicorn app:app"""

import contextlib
import os

from sqlalchemy import create_engine, text
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dbguard import Guard, GuardMiddleware, Public

engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))


@contextlib.asynccontextmanager
async def lifespan(app):
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    yield


def order(request):
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO orders VALUES (:city)"), request.path_params)
    guard.invalidate(f"city:{request.path_params['city']}")
    return Response(status_code=201)


def sales(request):
    with engine.connect() as connection:
        query = text("SELECT count(*) FROM orders WHERE city = :city")
        return JSONResponse({"orders": connection.scalar(query, request.path_params)})


routes = [Route("/orders/{city}", order, methods=["POST"]), Route("/sales/{city}", sales)]
app = Starlette(routes=routes, lifespan=lifespan)

guard = Guard(engine, redis=os.environ.get("REDIS_URL"))
app.add_middleware(GuardMiddleware, guard=guard)
guard.critical("POST /orders/{city}")
guard.protect(
    "GET /sales/*", cache=Public(ttl=60, per=None, tags="city:{city}"), fallback={"orders": None}
)
