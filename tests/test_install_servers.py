"""What `make test` does on a machine that lacks servers."""

import shutil

import pytest

from tests import install_servers

EVERY_PACKAGE = "postgresql pgbouncer mariadb-server redis-server prometheus chromium"
ALL_BUT_REDIS = "initdb postgres pgbouncer mariadb-install-db mariadbd prometheus promtool chromium"


@pytest.fixture
def add_program(tmp_path, monkeypatch):
    """The machine has `env`, and the shell scripts that the test adds."""
    (tmp_path / "env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("tests.servers.BEFORE_PATH", [])
    monkeypatch.setattr("tests.servers.AFTER_PATH", [])

    def add(name, script=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return add


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
@pytest.mark.parametrize("obstacle", ["no apt-get", "no sudo", "a password", "apt-get fails"])
def test_it_says_what_to_install(add_program, monkeypatch, capsys, obstacle, ci, status):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(install_servers, "ROOT", obstacle in ("no apt-get", "apt-get fails"))
    if obstacle != "no apt-get":
        add_program("apt-get", "exit 100")
    if obstacle == "a password":
        add_program("sudo", "exit 1")
    assert install_servers.main() == status
    command = f"sudo apt-get install -y --no-install-recommends {EVERY_PACKAGE}\n"
    assert capsys.readouterr().out.endswith(command)


@pytest.mark.parametrize("root", [True, False])
def test_it_installs_only_what_is_missing(add_program, monkeypatch, tmp_path, capfd, root):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(install_servers, "ROOT", root)
    for program in ALL_BUT_REDIS.split():
        add_program(program)
    install = f"{shutil.which('cp', path='/bin:/usr/bin')} {tmp_path}/initdb {tmp_path}/$5"
    add_program("apt-get", f'echo "$*"; [ "$2" = update ] || {install}')
    add_program("sudo", '[ "$1" = -n ] && shift && exec "$@"')
    assert [install_servers.main(), install_servers.main()] == [0, 0]
    assert capfd.readouterr().out.splitlines() == [
        "Installing redis-server",
        "-qq update",
        "-qq install -y --no-install-recommends redis-server",
    ]
