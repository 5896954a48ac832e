"""DATABASE_URL=postgresql+psycopg://... REPLICA_URL=postgresql+psycopg://... uvicorn app:app

`POST /orders/oslo` writes to the primary, and `GET /sales/oslo` is cached from the replica.
`POST /backfill` rewrites every order in small batches, as fast as the replica can follow, and
`GET /lag` shows how far behind that is. Without REPLICA_URL, the primary serves the reads too.
"""

import contextlib
import os

import sqlalchemy as sa
from fastapi import BackgroundTasks, FastAPI

from dbguard import Guard, GuardMiddleware, Public

BATCH = 1000

url = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
primary, replica = sa.create_engine(url), sa.create_engine(os.environ.get("REPLICA_URL", url))
guard = Guard(primary, redis=os.environ.get("REDIS_URL"), max_lag=1)
guard.attach(replica, name="replica", replica_of=primary)

orders = sa.Table(
    "orders",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("city", sa.String(100)),
    sa.Column("region", sa.String(100)),
)


@contextlib.asynccontextmanager
async def lifespan(app):
    orders.metadata.create_all(primary)
    yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware, guard=guard)


@app.post("/orders/{city}", status_code=201)
@guard.critical()
def order(city: str):
    with primary.begin() as connection:
        connection.execute(orders.insert().values(city=city))
    guard.invalidate(f"city:{city}")


# Until the replica has the new order, this page is loaded for each request and not stored.
@app.get("/sales/{city}")
@guard.protect(cache=Public(60, tags="city:{city}"))
def sales(city: str):
    with replica.connect() as connection:
        return {
            "orders": connection.scalar(sa.select(sa.func.count()).where(orders.c.city == city))
        }


@guard.job("backfill")
def backfill():
    with primary.connect() as connection:
        last = connection.scalar(sa.select(sa.func.max(orders.c.id))) or 0
    for first in range(0, last + 1, BATCH):
        with primary.begin() as connection:  # It waits here while the replica is behind.
            batch = orders.update().where(orders.c.id.between(first, first + BATCH - 1))
            connection.execute(batch.values(region=sa.func.upper(orders.c.city)))


@app.post("/backfill", status_code=202)
def start_backfill(tasks: BackgroundTasks):
    tasks.add_task(backfill)


@app.get("/lag")
def lag():
    return next(engine.lag for engine in guard.snapshot().engines if engine.name == "replica")
