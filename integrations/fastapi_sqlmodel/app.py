"""uvicorn app:app"""

import contextlib
import os
from typing import Annotated

from fastapi import Depends, FastAPI
from sqlmodel import Field, Session, SQLModel, create_engine, func, select

from dbguard import Guard, GuardMiddleware

engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
guard = Guard(engine, redis=os.environ.get("REDIS_URL"))


class Purchase(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    city: str


@contextlib.asynccontextmanager
async def lifespan(app):
    SQLModel.metadata.create_all(engine)
    yield


def session():
    with Session(engine) as db:
        yield db


Db = Annotated[Session, Depends(session)]
app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware, guard=guard)
guard.critical("POST /orders/{city}")


@app.post("/orders/{city}", status_code=201)
def order(db: Db, city: str) -> Purchase:
    db.add(purchase := Purchase(city=city))
    guard.invalidate_on_commit(db, f"city:{city}")
    db.commit()
    db.refresh(purchase)
    return purchase


# Unlike `Public`, this runs behind the route's dependencies, and so behind any authentication.
@guard.cached(ttl=60, per=None, tags="city:{city}", fallback=None)
def count_orders(db: Session, city: str) -> int:
    return db.exec(select(func.count()).where(Purchase.city == city)).one()


@app.get("/sales/{city}")
def sales(db: Db, city: str):
    return {"orders": count_orders(db, city)}
