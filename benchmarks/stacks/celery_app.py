"""Tasks, and the web app with which they share the database."""

import sqlalchemy as sa
from fastapi import FastAPI

from benchmarks.stacks import HEAVY
from dbguard import GuardMiddleware
from integrations.celery_worker.tasks import celery, engine, guard

app = FastAPI()
app.add_middleware(GuardMiddleware, guard=guard)


@sa.event.listens_for(engine, "do_connect")
def suit_pgbouncer(dialect, record, arguments, options):
    options["prepare_threshold"] = None


@celery.task(name="report", ignore_result=True)
def report(number):
    with engine.begin() as connection:
        connection.execute(HEAVY)
        connection.execute(sa.text("INSERT INTO reports VALUES (:number)"), {"number": number})


@app.post("/orders/{city}", status_code=201)
@guard.critical()
def order(city: str):
    with engine.begin() as connection:
        connection.execute(sa.text("INSERT INTO orders VALUES (:city)"), {"city": city})


@app.get("/sales/{city}")
def sales(city: str):
    with engine.connect() as connection:
        query = sa.text("SELECT count(*) FROM orders WHERE city = :city")
        return {"orders": connection.scalar(query, {"city": city})}


@app.get("/culprit")
def culprit():
    return {"culprit": guard.snapshot(fleet=True).diagnosis.culprit}
