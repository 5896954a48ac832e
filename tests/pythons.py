"""Prints the `oldest` or the `newest` supported Python on this machine."""

import glob
import os
import re
import subprocess
import sys

ASK = "import sys; print(sys.version_info.minor if sys.version_info.releaselevel == 'final' else 0)"


def installed():
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    for folder in (*os.get_exec_path(), *sorted(glob.glob(f"{pyenv}/versions/*/bin"))):
        for path in glob.glob(f"{folder}/python3.*"):
            if re.search(r"python3\.\d+$", path) and not re.search(r"/(shims|\.venv)/", path):
                minor = subprocess.run([path, "-c", ASK], capture_output=True, text=True).stdout
                if int(minor or 0) >= 11:
                    yield int(minor), path


if __name__ == "__main__":
    pick = {"oldest": min, "newest": max}[sys.argv[1]]
    print(pick(installed(), key=lambda found: found[0], default=(0, sys.executable))[1])
