"""Throw-away servers on free loopback ports."""

import contextlib
import glob
import json
import os
import platform
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from typing import ClassVar

import httpx
import psutil
import redis
import sqlalchemy as sa

from tests.ports import free_port, reserved_port

ROOT = os.geteuid() == 0
# Neither server runs as root.
AS_USER = {"user": "nobody", "group": "nogroup", "extra_groups": []} if ROOT else {}
# Debian keeps PostgreSQL's programs off the path, and the other servers off an ordinary user's.
BEFORE_PATH = ["/usr/lib/postgresql/*/bin"]
AFTER_PATH = ["/usr/sbin"]


def find(program):
    first = [path for pattern in BEFORE_PATH for path in sorted(glob.glob(pattern), reverse=True)]
    return shutil.which(program, path=os.pathsep.join([*first, os.environ["PATH"], *AFTER_PATH]))


class Server:
    """Use it as a context manager."""

    package = programs = None
    engine_options: ClassVar = {}

    @classmethod
    def missing(cls):
        return not all(map(find, cls.programs))

    def __enter__(self):
        self._reservation = contextlib.ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        self.folder = Path(tempfile.mkdtemp(prefix="dbguard-"))
        self.process = None
        if ROOT:
            shutil.chown(self.folder, "nobody")
        try:
            self.create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)
        self._reservation.close()

    def run(self, program, *arguments):
        command = [find(program), *arguments]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **AS_USER)

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=log, stderr=log, **AS_USER
            )
        deadline = time.monotonic() + 60
        while not self.answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self.folder / "log").read_text())
            time.sleep(0.02)

    def answers(self):
        try:
            self.execute("SELECT 1")
        except sa.exc.OperationalError:
            return False
        return True

    def execute(self, statement):
        options = {"poolclass": sa.NullPool, "isolation_level": "AUTOCOMMIT", **self.engine_options}
        engine = sa.create_engine(self.url(), **options)
        with engine.connect() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def send(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)  # First, so that it starts no more children.
        self.send(signal.SIGSTOP)
        # Until the last of its threads has stopped, a server may still answer.
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.send(signal.SIGCONT)

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            self.freeze()
            children = self.processes()[1:]
            self.send(signal.SIGKILL)
            self.process.wait()
            while any(map(_alive, children)):
                time.sleep(0.01)


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class PostgreSQL(Server):
    package = "postgresql"
    programs = ("initdb", "postgres")

    def create(self):
        self.run("initdb", "-D", "data", "-U", "shop", "-A", "trust", "-E", "UTF8", "--no-sync")

    def command(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        options = [part for setting in settings for part in ("-c", setting)]
        return [find("postgres"), "-D", "data", "-p", str(self.port), *options]

    def url(self, driver="psycopg"):
        return f"postgresql+{driver}://shop@127.0.0.1:{self.port}/postgres"

    def __exit__(self, *_):
        # Unlike SIGKILL, this lets it remove its shared memory.
        if self.process is not None and self.process.poll() is None:
            self.thaw()
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
        super().__exit__()


class Replica(PostgreSQL):
    """A hot standby that streams from `primary`."""

    programs = ("pg_basebackup", "postgres")

    def __init__(self, primary):
        self.primary = primary

    def create(self):
        source = ("-h", "127.0.0.1", "-p", str(self.primary.port), "-U", "shop")
        self.run("pg_basebackup", *source, "-D", "data", "-R", "-c", "fast", "--no-sync")

    def promote(self):
        self.execute("SELECT pg_promote()")

    def replay(self, on):
        self.execute(f"SELECT pg_wal_replay_{'resume' if on else 'pause'}()")
        while not on and self.execute("SELECT pg_get_wal_replay_pause_state()") != [("paused",)]:
            time.sleep(0.01)


class PgBouncer(Server):
    """In transaction mode, with `size` connections to `database`."""

    package = "pgbouncer"
    programs = ("pgbouncer",)
    engine_options: ClassVar = {"use_native_hstore": False}  # That needs a transaction.

    def __init__(self, database, size, *settings):
        self.database, self.size, self.settings = database, size, settings

    def create(self):
        (self.folder / "users").write_text('"shop" ""')
        lines = [
            "[databases]",
            f"postgres = host=127.0.0.1 port={self.database.port}",
            "[pgbouncer]",
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =",
            "auth_type = trust\nauth_file = users\npool_mode = transaction",
            f"default_pool_size = {self.size}\nmax_client_conn = 500",
            *self.settings,
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))

    def command(self):
        return [find("pgbouncer"), "pgbouncer.ini"]

    def url(self, driver="psycopg"):
        return f"postgresql+{driver}://shop@127.0.0.1:{self.port}/postgres"

    @staticmethod
    def connect_args(driver):
        """What each driver needs in order to keep no prepared statement on the server."""
        if driver == "asyncpg":
            return {
                "statement_cache_size": 0,
                "prepared_statement_cache_size": 0,
                "prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}",
            }
        return {"prepare_threshold": None} if driver in ("psycopg", "psycopg_async") else {}


class MariaDB(Server):
    package = "mariadb-server"
    programs = ("mariadb-install-db", "mariadbd")

    def __init__(self, *settings):
        self.settings = settings

    def options(self):
        # As it starts, it deletes the temporary tables that it finds, another server's too.
        folders = [f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]
        return ["--no-defaults", *folders, "--innodb-log-file-size=8M"]

    def create(self):
        self.run("mariadb-install-db", *self.options(), "--auth-root-authentication-method=normal")

    def command(self):
        network = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.folder}/s"]
        return [*self.server(), *self.options(), *network, "--skip-name-resolve", *self.settings]

    def server(self):
        return [find("mariadbd")]

    def follow(self, port):
        source = f"MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root'"
        self.execute(f"CHANGE MASTER TO {source}")
        self.execute("START REPLICA")

    def replay(self, on):
        self.execute(f"{'START' if on else 'STOP'} REPLICA SQL_THREAD")

    def url(self, driver="pymysql"):
        return f"mysql+{driver}://root@127.0.0.1:{self.port}/test"


class MySQL(MariaDB):
    """conda-forge's build, which `make test-mysql` installs. It is for x86, so Arm emulates it."""

    home = Path(os.environ.get("MYSQL_PREFIX", "missing"))

    @classmethod
    def missing(cls):
        return not (cls.home / "bin/mysqld").exists()

    def server(self):
        emulator = ["qemu-x86_64", "-L", f"{self.home}/x86_64-conda-linux-gnu/sysroot"]
        return [*emulator * (platform.machine() != "x86_64"), f"{self.home}/bin/mysqld"]

    def options(self):
        return [*super().options()[:-1], f"--basedir={self.home}", "--loose-mysqlx=OFF"]

    def create(self):
        (start := self.folder / "start.sql").write_text("CREATE DATABASE test;")
        self.run(*self.server(), *self.options(), "--initialize-insecure", f"--init-file={start}")
        start.write_text(
            "SET sql_log_bin = 0;\nCREATE USER IF NOT EXISTS root@'127.0.0.1';\n"
            "GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;"
        )
        self.settings += (f"--init-file={start}",)

    def follow(self, port):
        source = f"SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root'"
        self.execute(f"CHANGE REPLICATION SOURCE TO {source}, SOURCE_AUTO_POSITION = 1")
        self.execute("START REPLICA")


@contextlib.contextmanager
def replicated(kind, between=contextlib.nullcontext):
    """A primary, and a replica that reaches it by way of `between(primary)`."""
    if kind is PostgreSQL:
        with kind() as primary, between(primary) as source, Replica(source) as replica:
            yield primary, replica
        return
    both = ["--log-bin", "--sync-binlog=0", "--innodb-flush-log-at-trx-commit=0"]
    both += ["--gtid-mode=ON", "--enforce-gtid-consistency"] * (kind is MySQL)
    with (
        kind("--server-id=1", *both) as primary,
        between(primary) as source,
        kind("--server-id=2", *both) as replica,
    ):
        replica.follow(source.port)
        yield primary, replica


class Redis(Server):
    package = "redis-server"
    programs = ("redis-server",)

    def __init__(self, *settings, arguments=()):
        self.settings, self.arguments = settings, arguments

    def create(self):
        lines = ['save ""', "bind 127.0.0.1", f"port {self.port}", *self.settings]
        (file := self.folder / "redis.conf").write_text("\n".join(lines))
        file.chmod(0o666)

    def command(self):
        return [find("redis-server"), f"{self.folder}/redis.conf", *self.arguments]

    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def execute(self, *command):
        with redis.Redis.from_url(self.url(), protocol=2) as client:
            return client.execute_command(*command)

    def answers(self):
        try:
            self.execute("PING")
        except redis.AuthenticationError:
            pass
        except redis.ConnectionError:
            return False
        return True


class Sentinel(contextlib.ExitStack):
    """A master, its replica, and the sentinel that watches them."""

    def __enter__(self):
        with contextlib.ExitStack() as started:
            quick = "repl-diskless-sync-delay 0"
            self.master = started.enter_context(Redis(quick))
            address = f"127.0.0.1 {self.master.port}"
            self.replica = started.enter_context(Redis(quick, f"replicaof {address}"))
            self.wait_until(self._replicating)
            watch = [f"sentinel monitor shop {address} 1", "sentinel failover-timeout shop 1000"]
            watch.append("sentinel down-after-milliseconds shop 1000")
            self.sentinel = started.enter_context(Redis(*watch, arguments=["--sentinel"]))
            self.wait_until(self.can_fail_over)
            self.push(started.pop_all())
        return self

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the sentinel never got there"
            time.sleep(0.02)

    def _replicating(self):
        return b"link_status:up" in self.replica.execute("EVAL", "return redis.call('INFO')", 0)

    def can_fail_over(self):
        return "ok" in str(self.sentinel.execute("SENTINEL", "REPLICAS", "shop"))

    def client(self, module=redis):
        """One of the addresses is dead, as in real life."""
        addresses = [("127.0.0.1", free_port()), ("127.0.0.1", self.sentinel.port)]
        return module.Sentinel(addresses).master_for("shop")


class Prometheus(Server):
    package = "prometheus"
    programs = ("prometheus", "promtool")

    def __init__(self, target):
        self.target = target

    def create(self):
        scrape = {"job_name": "shop", "scrape_interval": "1s", "metrics_path": "/metrics/"}
        config = {"scrape_configs": [{**scrape, "static_configs": [{"targets": [self.target]}]}]}
        (self.folder / "prometheus.yml").write_text(json.dumps(config))

    def command(self):
        files = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        return [find("prometheus"), *files, f"--web.listen-address=127.0.0.1:{self.port}"]

    def execute(self, query):
        url = f"http://127.0.0.1:{self.port}/api/v1/query"
        response = httpx.get(url, params={"query": query}, trust_env=False)
        return response.raise_for_status().json()["data"]["result"]

    def answers(self):
        with contextlib.suppress(httpx.HTTPError):
            return self.execute("1")


class Chromium(Server):
    """Playwright starts it."""

    package = "chromium"
    programs = ("chromium",)


SERVERS = (PostgreSQL, PgBouncer, MariaDB, Redis, Prometheus, Chromium)
