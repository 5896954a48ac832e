"""A backfill beside a streaming replica, with and without dbguard.

The replica's link is limited to a part of what the bare backfill writes. Lag is measured apart from
dbguard, as the age of the newest heartbeat row that the replica has.
"""

import contextlib
import threading
import time

import sqlalchemy as sa
from prometheus_client import CollectorRegistry

from benchmarks.report import marked, publish
from dbguard import Guard
from tests.relay import Relay
from tests.servers import MariaDB, PostgreSQL, replicated

MAX_LAG, SECONDS, LINK, ROWS = 0.5, 12.0, 1_000_000, 40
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
            lags = f"{bare / MAX_LAG:.1f}", marked(f"{lag / MAX_LAG:.1f}", lag < 2 * MAX_LAG)
            done = marked(f"{100 * rate / most:.0f}", rate >= 0.8 * most)
            yield kind.__name__, f"{written / most:.1f}", *lags, done


def main(_):
    rows = [row for kind in (PostgreSQL, MariaDB) for row in lag_rows(kind)]
    columns = ("Database", "Writes, to the replay rate", "Lag in `max_lag`s: no guard", "dbguard")
    publish("replicas", (*columns, "Of the replay rate, %"), rows)
