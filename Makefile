PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-jax lint bench

demo: $(VENV)/.installed
	$(BIN)/kerascov demo

test: $(VENV)/.with-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-jax: $(VENV)/.with-dev $(VENV)/.with-jax
	KERAS_BACKEND=jax $(BIN)/pytest -q -n 2 --dist loadfile -m numerical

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
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
