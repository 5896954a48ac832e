"""Apps that are wired by `attach_all` share entries and jobs only with their own workers."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.real_time, pytest.mark.slow]

APP = """
import os, subprocess, sys
import dbguard, sqlalchemy

redis, *databases = sys.argv[1:]
guard = dbguard.Guard(redis=redis or None, name=os.environ.get("NAME"), per=None)
guard.attach_all()
engines = [sqlalchemy.create_engine(f"sqlite:///{each}") for each in databases]
"""
JOB = """
@guard.job("cleanup")
def cleanup():
    print("ran", databases[0], flush=True)
    if other := os.environ.pop("OTHER", None):
        subprocess.run([*sys.orig_argv[:4], other], check=True)

cleanup()
"""
CACHED = "print(guard.cached(60)(lambda: f'{databases[0]} {os.getpid()}')())"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, *databases, redis=""):
        command = [sys.executable, "-c", APP + code, redis, *databases]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("other", "runs"), [("blog", ["shop", "blog"]), ("shop", ["shop"])])
def test_a_job_is_kept_from_overlapping_only_its_own_apps(run, monkeypatch, other, runs):
    monkeypatch.setenv("OTHER", other)
    assert run(JOB, "shop").stdout.splitlines() == [f"ran {each}" for each in runs]


def test_two_deployments_on_one_redis(run, redis_server):
    first, other, again = (
        run(CACHED, each, redis=redis_server.url()) for each in ("shop", "staging", "shop")
    )
    assert (other.stdout.split()[0], again.stdout) == ("staging", first.stdout)
    assert "Give each its own name=" in other.stderr


def test_with_several_databases_and_no_name_no_entry_is_shared(run, redis_server):
    outputs = [run(CACHED, each, "users", redis=redis_server.url()) for each in ("shop", "staging")]
    assert [each.stdout.split()[0] for each in outputs] == ["shop", "staging"]


def test_with_several_databases_a_job_needs_a_name(run, monkeypatch):
    assert 'Guard(name="shop")' in run(JOB, "shop", "blog").stderr
    monkeypatch.setenv("NAME", "shop")
    assert run(JOB, "shop", "blog").stdout == "ran shop\n"
