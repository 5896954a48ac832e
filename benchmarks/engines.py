"""What many idle engines cost, and what they leave behind."""

import gc
import threading
import time
import tracemalloc

import sqlalchemy as sa
from prometheus_client import CollectorRegistry

from benchmarks.report import publish
from dbguard import Guard
from tests.servers import PostgreSQL

ENGINES = 500


def figures():
    """Each is used once, on a server that allows 100 connections."""

    def use(guard):
        made = [sa.create_engine(server.url()) for _ in range(ENGINES)]
        for engine in made:
            guard.attach(engine)
            with guard.lane("tenant"), engine.connect() as connection:
                connection.exec_driver_sql("SELECT 1")
        return made

    with PostgreSQL() as server:
        registry = CollectorRegistry()
        made = use(guard := Guard(registry=registry, name="tenants"))
        time.sleep(12)
        began = time.process_time()
        time.sleep(10)
        yield "Idle, % of a core", f"{10 * (time.process_time() - began):.2f}"
        yield "Threads", sum(each.name.startswith("dbguard") for each in threading.enumerate())
        tracemalloc.start()
        for turn in range(2):
            while made:
                made.pop().dispose()
            for _ in range(3):  # dbguard's threads may be looking at some of them just now.
                time.sleep(1)
                gc.collect()
            kept, made = tracemalloc.get_traced_memory()[0], [] if turn else use(guard)
        samples = [x for family in registry.collect() for x in family.samples]
        yield "Series left", sum("engine" in each.labels for each in samples)
        yield "Bytes left for each engine", kept // ENGINES
        sessions = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type ~ 'client'"
        yield "Sessions left", server.execute(sessions)[0][0]
        guard.close()


def main():
    columns, row = zip(*figures(), strict=True)
    publish("engines", columns, [row])
