"""A backfill beside a streaming replica, with and without dbguard; and 500 idle engines.

python -m benchmarks.replicas [--only postgresql mariadb engines]

The replica's link is limited to a part of what the bare backfill writes. Lag is measured apart from
dbguard, as the age of the newest heartbeat row that the replica has.
"""

import argparse
import contextlib
import gc
import sys
import threading
import time
import tracemalloc

import sqlalchemy as sa
from prometheus_client import CollectorRegistry

from benchmarks.report import publish
from dbguard import Guard
from tests.relay import Relay
from tests.servers import MariaDB, PostgreSQL, replicated

MAX_LAG, SECONDS, LINK, ROWS, ENGINES = 0.5, 12.0, 1_000_000, 40, 500
BATCH = sa.text("INSERT INTO filled VALUES (:text)")


@contextlib.contextmanager
def heartbeat(primary, replica):
    """Gives a list that gets the replica's lag every 20 ms."""
    lags, over = [0.0], threading.Event()

    def beat():
        options = {"isolation_level": "AUTOCOMMIT", "poolclass": sa.NullPool}
        writer, reader = (sa.create_engine(x.url(), **options) for x in (primary, replica))
        with writer.connect() as write, reader.connect() as read:
            began = time.monotonic()
            while not over.wait(0.02):
                write.exec_driver_sql(f"UPDATE beat SET at = {time.monotonic()}")
                seen = read.exec_driver_sql("SELECT at FROM beat").scalar()
                lags.append(time.monotonic() - max(began, seen))

    (thread := threading.Thread(target=beat)).start()
    try:
        yield lags
    finally:
        over.set()
        thread.join()


def backfill(primary, replica, pause, *, guarded):
    """Returns the worst lag, and the batches a second until the replica has them all."""
    engine, batches = sa.create_engine(primary.url()), []

    def work():
        # The bare one stops sooner, since the replica would need minutes to catch up.
        while time.monotonic() - began < (SECONDS if guarded else SECONDS / 4):
            with engine.begin() as connection:
                connection.execute(BATCH, [{"text": "x" * 500}] * ROWS)
            batches.append(time.sleep(pause))

    guard = Guard(max_lag=MAX_LAG, registry=CollectorRegistry())
    if guarded:
        guard.attach(sa.create_engine(replica.url()), replica_of=engine)
    with heartbeat(primary, replica) as lags:
        began = time.monotonic()
        (guard.job("backfill")(work) if guarded else work)()
        ended = time.monotonic()
        while time.monotonic() - lags[-1] < ended and time.monotonic() < ended + 60:
            time.sleep(0.01)
        rate = len(batches) / (time.monotonic() - began)
    guard.close()
    engine.dispose()
    return max(lags), rate, len(batches) / (ended - began)


def lag_rows(kind):
    relays = []

    def link(primary):
        relays.append(Relay(primary))
        return relays[0]

    with replicated(kind, link) as (primary, replica):
        primary.execute("CREATE TABLE filled (text varchar(500))")
        primary.execute("CREATE TABLE beat (at double precision)")
        primary.execute("INSERT INTO beat VALUES (0)")
        time.sleep(1)
        relays[0].bytes_a_second = LINK
        for pause in (0.006, 0.002):
            bare, most, written = backfill(primary, replica, pause, guarded=False)
            lag, rate, _ = backfill(primary, replica, pause, guarded=True)
            lags = (f"{each / MAX_LAG:.1f}" for each in (bare, lag))
            yield kind.__name__, f"{written / most:.1f}", *lags, f"{100 * rate / most:.0f}"


def engines():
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
        yield "Threads", sorted(x.name for x in threading.enumerate() if x.name != "MainThread")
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
    kinds = {"postgresql": PostgreSQL, "mariadb": MariaDB}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=(names := [*kinds, "engines"]), default=names)
    only = parser.parse_args().only
    if rows := [row for name in kinds if name in only for row in lag_rows(kinds[name])]:
        columns = ("Database", "Writes, to replay", "Bare lag, to max_lag", "Guarded lag")
        publish("replicas", (*columns, "% of what the replica can replay"), rows)
    if "engines" in only:
        publish("engines", (f"{ENGINES} engines", ""), list(engines()))
    return int(any(float(row[3]) >= 2 or int(row[4]) < 80 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
