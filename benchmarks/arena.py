"""A database on one core, and rivals that take turns at it."""

import contextlib
import json
import os
import resource

import psutil

from dbguard._demo.server import serve
from tests.servers import MariaDB, PostgreSQL, Redis

*OTHER_CORES, DATABASE_CORE = sorted(os.sched_getaffinity(0))


class Pinned(PostgreSQL):
    def command(self):
        return ["taskset", "--cpu-list", str(DATABASE_CORE), *super().command()]


class PinnedMariaDB(MariaDB):
    def command(self):
        relaxed = "--innodb-flush-log-at-trx-commit=0"  # As PostgreSQL runs without fsync.
        return ["taskset", "--cpu-list", str(DATABASE_CORE), *super().command(), relaxed]


class Arena(contextlib.ExitStack):
    def __init__(self, database="postgresql"):
        super().__init__()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
        psutil.Process().cpu_affinity(OTHER_CORES or [DATABASE_CORE])
        self.callback(psutil.Process().cpu_affinity, [*OTHER_CORES, DATABASE_CORE])
        self.database = self.enter_context(
            Pinned() if database == "postgresql" else PinnedMariaDB()
        )
        self.redis = self.enter_context(Redis())
        self.database.execute("CREATE TABLE orders (id serial PRIMARY KEY, product int)")

    @contextlib.contextmanager
    def worker(self, name, module="rivals", **settings):
        """Yields the address of a process that runs the rival of that name."""
        usual = {"style": "async", "pool": 10, "ttl": 2, "redis": self.redis.url()}
        settings = {**usual, "name": name, "url": self.database.url(), **settings}
        factory = "create_bare" if name == "bare" else "create_app"
        environment = {"RIVAL": json.dumps(settings), "DBGUARD_JOB_DIR": str(self.redis.folder)}
        with serve(f"benchmarks.{module}:{factory}", environment) as (address, _):
            yield address

    def clear(self):
        """Leaves nothing of the last rival's running or cached."""
        self.redis.kill()
        self.redis.start()
        if isinstance(self.database, Pinned):
            others = (
                "usename = 'shop' AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            self.database.execute(
                f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
            )
        else:
            self.database.kill()
            self.database.start()
