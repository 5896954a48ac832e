"""`dbguard demo`, shortened."""

import re
import signal
import sys

import pytest
import sqlalchemy as sa

from dbguard._cli import main
from dbguard._demo import replay
from tests.ports import free_port

pytestmark = pytest.mark.real_time
ONLY_IN_SWEEP = [pytest.param(each, marks=pytest.mark.sweep) for each in (None, "mariadb")]


@pytest.fixture(autouse=True)
def own_signals(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.mark.server
@pytest.mark.parametrize("database", ["postgresql", *ONLY_IN_SWEEP])
def test_it_runs_both_shops_and_leaves_only_what_it_found(database, request, capsys, monkeypatch):
    monkeypatch.setattr(replay, "COUNTED_FROM", 1)
    monkeypatch.setattr(replay, "SECONDS", 2)
    arguments = ["demo"]
    if database:
        server = request.getfixturevalue(database)
        server.execute("CREATE TABLE orders (n int)")
        arguments += ["--database-url", re.sub(r"^[^:]+", database.upper(), server.url()) + "/ "]
    if database == "postgresql":
        (redis := request.getfixturevalue("redis_server")).execute("SET", "theirs", 1)
        arguments += ["--redis-url", redis.url()]
    assert main(arguments) == 0
    if database == "postgresql":
        assert redis.execute("KEYS", "*") == [b"theirs"]
        assert "cmdstat_evalsha" in redis.execute("INFO", "commandstats")
    output = capsys.readouterr().out
    assert len(re.findall(r"Orders \(critical\)\W+[\d.]+%\W+[\d.]+%", output)) == 3
    if database:
        engine = sa.create_engine(server.url(), poolclass=sa.NullPool)
        names = sa.inspect(engine).get_table_names()
        assert [name for name in names if "orders" in name or "demo" in name] == ["orders"]
        server.execute("DROP TABLE orders")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("shop", "must look like"),
        ("oracle://ann:hunter2@127.0.0.1/shop", "must look like"),
        ("postgresql://ann:hunter2@127.0.0.1:{}/shop", "could not connect"),
        ("mysql://ann:hunter2@127.0.0.1:{}/shop", "could not connect"),
        ("redis://:hunter2@127.0.0.1:{}", "could not connect to Redis"),
        ("redis:hunter2", "must be a URL"),
    ],
)
def test_a_bad_url_gets_a_plain_error(capsys, url, message):
    option = "--redis-url" if url.startswith("redis") else "--database-url"
    assert main(["demo", option, url.format(free_port())]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "hunter2" not in error


def test_serve_names_its_outages(capsys):
    assert main(["demo", "--serve", "flood"]) == 1
    assert "There are: avalanche, tenant, lock." in capsys.readouterr().err


def test_a_missing_extra_names_its_install_command(capsys, monkeypatch):
    monkeypatch.delattr("dbguard._demo.replay")
    monkeypatch.delitem(sys.modules, "dbguard._demo.replay")
    monkeypatch.setitem(sys.modules, "rich.progress", None)
    assert main(["demo"]) == 1
    assert 'pip install ".[demo]"' in capsys.readouterr().err
