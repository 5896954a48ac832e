"""A database on one core, and rivals that take turns at it."""

import contextlib
import json
import resource

import psutil

from benchmarks.rig import DATABASE_CORE, OTHER_CORES, Pinned
from dbguard._demo.server import serve
from tests.servers import MariaDB, Redis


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
        self.database = self.enter_context(
            Pinned() if database == "postgresql" else PinnedMariaDB()
        )
        self.redis = self.enter_context(Redis())
        self.database.execute("CREATE TABLE orders (id serial PRIMARY KEY, product int)")

    @contextlib.contextmanager
    def rival(self, name, module="rivals", **settings):
        """Yields its address. Afterwards nothing of its is left running or cached."""
        usual = {"style": "async", "pool": 10, "ttl": 2, "scale": 1, "redis": self.redis.url()}
        settings = {**usual, "name": name, "url": self.database.url(), **settings}
        factory = "create_bare" if name == "bare" else "create_app"
        with serve(f"benchmarks.{module}:{factory}", {"RIVAL": json.dumps(settings)}) as (
            address,
            _,
        ):
            yield address
        self.clear()

    def clear(self):
        self.redis.execute("FLUSHALL")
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
