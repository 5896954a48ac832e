# Each target does its own set-up. It needs only Python 3.11 or later, git and make.

PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen

.PHONY: demo test lint bench

demo: $(UV)
	$(RUN) --no-dev --extra demo dbguard demo $(ARGS)

test: lint
	$(RUN) python -m tests.servers
	$(RUN) pytest $(ARGS)
	$(RUN) --isolated --with 'fastapi==0.115.*' --with 'sqlalchemy==2.0.*' \
		python -m pytest --deselect tests/test_demo.py $(ARGS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-logo

bench: $(UV)
	$(RUN) python -m tests.servers
	$(RUN) python -m benchmarks.replay $(ARGS)
	$(RUN) python -m benchmarks.fleet
	$(RUN) python -m benchmarks.overhead
	$(RUN) python -m benchmarks.deadlines
	$(RUN) python -m benchmarks.soak

# Some systems ship Python without pip, others without venv.
.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv --clear .tools && .tools/bin/pip install --quiet uv; }
