import contextlib
import secrets

import pytest

from tests.drivers import POSTGRESQL


@pytest.fixture
def started():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def table(server):
    server.execute(f"CREATE TABLE {(name := f't_{secrets.token_hex(4)}')} (n int PRIMARY KEY)")
    server.execute(f"INSERT INTO {name} VALUES (1)")
    return name


@pytest.fixture
def other(sync_engine, server, driver):
    """Another program's connection, as the superuser."""
    named = {"connect_args": {"application_name": "psql <b>"}} if driver in POSTGRESQL else {}
    with sync_engine(url=server.url(), **named).connect() as connection:
        own = "SELECT pg_backend_pid()" if driver in POSTGRESQL else "SELECT CONNECTION_ID()"
        connection.info["session"] = connection.exec_driver_sql(own).scalar()
        yield connection
