"""Runs an app under uvicorn, in a process of its own, on a free loopback port."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

STARTS_WITHIN = 60.0


class DemoError(Exception):
    """Something that the user can mend. Shown without a traceback."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serve(
    factory: str, environment: Mapping[str, str], options: Sequence[str] = ()
) -> Iterator[tuple[str, int]]:
    """Yields the server's address and its process id."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", factory, "--port", str(port)]
    command += ["--host", "127.0.0.1", "--no-access-log", "--timeout-keep-alive", "120", *options]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, env={**os.environ, **environment}, stdout=log, stderr=log
        ) as process,
    ):
        try:
            deadline = time.monotonic() + STARTS_WITHIN
            while not listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise DemoError(f"the server did not start:\n{log.read()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            # An overloaded server would take minutes to work off its backlog.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            process.kill()
