# Each target does its own set-up. It needs only Python 3.11 or later, git and make.

PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen

# Tests on real servers mostly wait, so the whole suite gets more processes than there are cores.
# Each process starts one of each server, and its tests share them.
WORKERS ?= 3
PYTEST := python -m pytest --dist worksteal
SUITE = $(PYTEST) --numprocesses $(WORKERS) $(ARGS)
LOWEST := .venv-lowest
find_python = "$$($(RUN) python tests/pythons.py $(1))"

# The package may not have more lines than this. Lower it whenever the package shrinks.
MOST_LINES := 24447

.PHONY: demo check test test-fastapi sweep test-all test-newest test-lowest test-drivers lint size \
	test-mysql servers bench

demo: $(UV)
	$(RUN) --no-dev --extra demo dbguard demo $(ARGS)

# The linters, and the quick tests that need no server.
check: lint
	$(RUN) $(PYTEST) --numprocesses auto --maxprocesses 8 -m 'not (server or slow or sweep)' \
		$(ARGS)

# The linters and the tests, with the locked versions, on a few seeds and drivers.
test: lint servers
	$(RUN) $(PYTEST) --numprocesses $(WORKERS) -m 'not sweep' $(ARGS)

# An app with included routers on each minor release of FastAPI.
test-fastapi: $(UV)
	$(RUN) python -m tests.fastapi_releases $(ARGS)

# Every seed, driver and version. Run this before a release.
sweep: lint test-fastapi test-drivers test-mysql test-lowest test-newest test-all

# The suite on every seed and every usual driver, with the locked versions.
test-all: servers
	$(RUN) $(SUITE)

# The suite on the newest Python that is installed.
test-newest: servers
	$(RUN) --isolated --python $(call find_python,newest) $(SUITE)

# The suite on the oldest Python that is installed, with the lowest versions that pyproject.toml
# allows. `uv pip` neither reads nor writes uv.lock.
test-lowest: servers
	$(UV) venv --quiet --clear --python $(call find_python,oldest) $(LOWEST)
	$(UV) pip install --python $(LOWEST) --resolution lowest-direct \
		--editable . --requirements pyproject.toml --all-extras --group dev
	UV="$(abspath $(UV))" $(LOWEST)/bin/$(SUITE)

# The databases' contract on every other driver, in an environment of its own. pg8000 leaves the
# socket of a broken connection to the garbage collector.
test-drivers: $(UV)
	$(RUN) python -m tests.install_servers gcc pkg-config mariadb_config pg_config
	DRIVERS=others $(RUN) --isolated --group drivers $(SUITE) tests/database/servers \
		-W 'ignore:Exception ignored in:pytest.PytestUnraisableExceptionWarning'

# Locks, cancels and replication on MySQL itself. It needs micromamba. conda-forge's build is for
# x86, so on Arm it runs under QEMU. To try another release, pass MYSQL=8.4.
MYSQL ?= 9
MYSQL_PREFIX ?= $(or $(TMPDIR),/tmp)/dbguard-mysql-$(MYSQL)
test-mysql: servers
	test "$$(uname -m)" = x86_64 || $(RUN) python -m tests.install_servers qemu-x86_64
	test -e $(MYSQL_PREFIX)/bin/mysqld || CONDA_OVERRIDE_GLIBC=2.34 micromamba create --yes --quiet \
		--prefix $(MYSQL_PREFIX) --platform linux-64 --channel conda-forge \
		'mysql-server=$(MYSQL)' 'sysroot_linux-64>=2.28'
	MYSQL_PREFIX=$(MYSQL_PREFIX) $(RUN) $(PYTEST) -m sweep $(ARGS) \
		tests/database/servers/test_mysql.py tests/database/servers/test_replicas.py

lint: size $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-logo

size:
	@lines=$$(grep -ra --exclude-dir=__pycache__ '' dbguard pytest_dbguard.py | wc -l); \
		echo "dbguard has $$lines lines, and MOST_LINES in the Makefile allows $(MOST_LINES)."; \
		test $$lines -le $(MOST_LINES)

servers: $(UV)
	$(RUN) python -m tests.install_servers

# A figure that misses its target is printed in bold. Only the soak can fail.
bench: servers
	$(RUN) python -m tests.install_servers wrk
	for name in outages throughput scaling soak; \
		do $(RUN) --group bench python -m benchmarks.$$name || exit; done

# Some systems ship Python without pip, others without venv.
.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv --clear .tools && .tools/bin/pip install --quiet uv; }
