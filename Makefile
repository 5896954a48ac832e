# Each target does its own set-up. It needs only Python 3.11 or later, git and make.

PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen

.PHONY: demo test lint bench

demo: $(UV)
	$(RUN) --no-dev --extra demo dbguard demo $(ARGS)

OLDEST := --with 'fastapi==0.115.*' --with 'sqlalchemy==2.0.*'
PYTEST := python -m pytest --deselect tests/test_simulation.py --deselect tests/test_package.py
on = $(RUN) --isolated --python "$$($(RUN) python tests/pythons.py $(1))"

# Everything once; then the oldest dependencies and the newest, on the oldest Python and the newest.
test: lint
	$(RUN) python -m tests.servers
	$(RUN) pytest $(ARGS)
	$(call on,oldest) $(OLDEST) $(PYTEST) -k 'not demo' $(ARGS)
	$(call on,newest) $(PYTEST) --deselect tests/test_faults.py $(ARGS)
	$(call on,newest) $(OLDEST) $(PYTEST) -m 'not server' $(ARGS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-logo

# A missed target fails the run, but only at its end.
bench: $(UV)
	$(RUN) python -m tests.servers wrk
	@status=0; for name in outages throughput functions overhead scaling replay fleet deadlines soak; \
		do $(RUN) --group bench python -m benchmarks.$$name || status=1; done; exit $$status

# Some systems ship Python without pip, others without venv.
.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv --clear .tools && .tools/bin/pip install --quiet uv; }
