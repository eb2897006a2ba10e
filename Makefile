PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := install --quiet --disable-pip-version-check
PYTEST := pytest -q -n 2 --dist loadfile

.PHONY: demo test test-jax test-oldest test-wheel lint bench

demo: $(VENV)/.installed
	$(BIN)/kerascov demo

test: $(VENV)/.with-dev
	$(BIN)/$(PYTEST)

test-jax: $(VENV)/.with-dev $(VENV)/.with-jax
	KERAS_BACKEND=jax $(BIN)/$(PYTEST) -m numerical

# The lowest versions that setup.cfg admits.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/pip $(INSTALL) --editable ".[dev]" "tensorflow==2.19.*" "keras==3.10.*"
	$(VENV)-oldest/bin/$(PYTEST)

test-wheel:
	PYTHON=$(PYTHON) tests/installed.sh

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ONLY="pgd coverage" runs some of them.
bench: $(VENV)/.with-dev $(VENV)/.with-bench
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks $(ONLY)

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) --editable .
	@touch $@

$(VENV)/.with-%: $(VENV)/.installed
	$(BIN)/pip $(INSTALL) --editable ".[$*]"
	@touch $@
