"""uvicorn app:app"""

import contextlib
import os
from typing import Annotated

from fastapi import Depends, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from dbguard import Guard, GuardMiddleware, Public

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db"))
guard = Guard(engine, redis=os.environ.get("REDIS_URL"))


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    yield
    await engine.dispose()


async def session():
    async with AsyncSession(engine) as db:
        yield db


Db = Annotated[AsyncSession, Depends(session)]
app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware, guard=guard)
if token := os.environ.get("DBGUARD_TOKEN"):
    app.mount("/status", guard.status_app(token=token))


@app.get("/metrics")
def metrics():
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@app.post("/orders/{city}", status_code=201)
@guard.critical()
async def order(db: Db, city: str):
    await db.execute(text("INSERT INTO orders VALUES (:city)"), {"city": city})
    guard.invalidate_on_commit(db, f"city:{city}")
    await db.commit()


@app.get("/sales/{city}")
@guard.protect(cache=Public(ttl=60, tags="city:{city}"), fallback={"orders": None})
async def sales(db: Db, city: str):
    query = text("SELECT count(*) FROM orders WHERE city = :city")
    return {"orders": await db.scalar(query, {"city": city})}
