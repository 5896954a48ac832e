"""Installs the servers that the tests need, or says exactly what to install.

Arguments are further programs, each in the Debian package of its own name or in `PACKAGES`.
"""

import os
import shutil
import subprocess
import sys

from tests.servers import ROOT, SERVERS

PACKAGES = {
    "mariadb_config": "libmariadb-dev",
    "pg_config": "libpq-dev",
    "qemu-x86_64": "qemu-user",
}
INSTALL = ("install", "-y", "--no-install-recommends")


def missing_packages(programs=()):
    servers = [server.package for server in SERVERS if server.missing()]
    return servers + [
        PACKAGES.get(program, program) for program in programs if not shutil.which(program)
    ]


def advice(packages):
    names = " ".join(packages)
    return (
        f"Missing: {names}. The tests that need these cannot run.\n"
        "On Debian or Ubuntu, install them with:\n"
        f"    sudo apt-get update && sudo apt-get {' '.join(INSTALL)} {names}"
    )


def try_to_install(packages):
    """Only as root, or where sudo asks for no password."""
    if not shutil.which("apt-get") or not (ROOT or shutil.which("sudo")):
        return
    print("Installing", *packages, flush=True)
    sudo = [] if ROOT else ["sudo", "-n"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if subprocess.run([*apt, "update"]).returncode == 0:
        subprocess.run([*apt, *INSTALL, *packages])


def main(programs=()):
    if packages := missing_packages(programs):
        try_to_install(packages)
    if packages := missing_packages(programs):
        print(advice(packages))
        return 1 if os.environ.get("CI") else 0
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
