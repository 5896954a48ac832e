"""Servers and workers for one run of `shop`."""

import contextlib
import os
import resource
import signal

import psutil

from benchmarks import shop
from dbguard._demo.server import serve
from tests.servers import PgBouncer, PostgreSQL, Redis

*OTHER_CORES, DATABASE_CORE = sorted(os.sched_getaffinity(0))


class Pinned(PostgreSQL):
    def command(self):
        return ["taskset", "--cpu-list", str(DATABASE_CORE), *super().command()]


class Rig(contextlib.ExitStack):
    """The database has one core to itself. The app, Redis and the clients share the others."""

    def __init__(self, style, *, guarded=True, redis=False, ttl=2.0, job=False, pooler=0):
        super().__init__()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
        psutil.Process().cpu_affinity(OTHER_CORES or [DATABASE_CORE])
        self.environment = {
            "SHOP_STYLE": style,
            "SHOP_GUARDED": "1" * guarded,
            "SHOP_TTL": str(ttl),
            "SHOP_JOB": "1" * job,
            "SHOP_POOLER": "1" * bool(pooler),
        }
        self.wants_redis, self.pooler = redis, pooler
        self.pids = {}

    def __enter__(self):
        with contextlib.ExitStack() as started:
            self.database = started.enter_context(Pinned())
            self.database.execute(shop.SCHEMA)
            self.environment["SHOP_URL"] = self.database.url()
            self.environment["DBGUARD_JOB_DIR"] = str(self.database.folder / "jobs")
            if self.pooler:
                pooler = started.enter_context(PgBouncer(self.database, self.pooler))
                self.environment["SHOP_URL"] = pooler.url()
            if self.wants_redis:
                self.redis = started.enter_context(Redis())
                self.environment["SHOP_REDIS"] = self.redis.url()
            self.push(started.pop_all())
        return self

    def start_workers(self, count):
        """Each is a uvicorn process with an address of its own."""
        factory = "benchmarks.shop:create_app"
        workers = dict(self.enter_context(serve(factory, self.environment)) for _ in range(count))
        self.pids |= workers
        return list(workers)

    def kill_workers(self, addresses):
        for address in addresses:
            os.kill(self.pids[address], signal.SIGKILL)
