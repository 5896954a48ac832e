"""The package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = os.environ.get("UV") or shutil.which("uv")
pytestmark = [pytest.mark.server, pytest.mark.skipif(not UV, reason="needs uv: run `make test`")]


@pytest.fixture
def run(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}

    def run(*command, status=0):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    run(UV, "venv", "--python", sys.executable, ".venv")
    return run


@pytest.mark.timeout(400)
def test_from_a_wheel(run, tmp_path):
    run(UV, "build", "--wheel", "--out-dir", ".", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {name.partition("/")[0] for name in names} == {"dbguard", "pytest_dbguard.py"}
    assert {
        "dbguard/py.typed",
        "dbguard/_status/page.js",
        "dbguard/_shared/redis/store.lua",
    } <= set(names)
    run(UV, "pip", "install", wheel)
    assert not {"fastapi", "psycopg", "aiosqlite"} & set(run(UV, "pip", "list").split())
    run(".venv/bin/python", "-c", "import dbguard.testing; dbguard.Guard().status_app(token='t')")
    assert 'pip install ".[demo]"' in run(".venv/bin/dbguard", "demo", status=1)
    run(UV, "pip", "install", f"dbguard[demo] @ {wheel.as_uri()}")
    assert "Answered within" in run(".venv/bin/dbguard", "demo")


@pytest.mark.timeout(400)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.sweep
def test_from_a_git_url(run):
    run(UV, "pip", "install", f"dbguard[demo] @ git+{ROOT.as_uri()}")
    assert "Answered within" in run(".venv/bin/dbguard", "demo")
