PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
MINUTES ?= 10
TRUTH ?= tests/truth
PYTEST = pytest -q -n $(WORKERS) --dist loadfile
BRIEF = cli/test_commands.py cli/test_safety.py io serve/test_check.py problem/test_images.py test_golden.py
WITHOUT_TENSORFLOW = test_without_tensorflow.py test_support.py::test_a_cell_on_jax train/callbacks/test_board.py \
	cli/test_commands.py::test_each_fuzzer_runs cli/test_commands.py::test_steering_from_the_command_line \
	cli/test_commands.py::test_every_form_of_the_data_gives_the_same_inputs io/test_models.py::test_keras_2_nested_backbone \
	train/callbacks/test_selection.py::test_each_epoch_trains_on_the_cases_chosen_just_before_it[arrays] \
	search/generative/test_aeg.py::test_a_saved_aeg_keeps_all_it_needs_to_train_on
# An extra can only add a requirement, so these are read from setup.cfg, with JAX in TensorFlow's place.
ON_JAX = $(shell sed -n "/^install_requires/,/^$$/s/^  *\(.*\)/'\1'/p" setup.cfg | sed "s/^'tensorflow>.*/jax/")
# Without cached bytecode, every process spends seconds importing TensorFlow.
unexport PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK := 1

# uv installs in seconds; pip is the fallback, since only it reads pip's settings.
install = ($(1)/bin/pip install --quiet uv && $(1)/bin/uv pip install --quiet --python $(1)/bin/python $(2)) \
	|| $(1)/bin/pip install --quiet $(2)

.PHONY: demo install-jax test test-long test-truth test-slow test-jax test-without-tensorflow test-oldest \
	test-oldest-brief test-wheel lint docs bench bench-gpu

demo: $(VENV)/.installed
	$(BIN)/kerascov demo

# Into the present environment, without TensorFlow.
install-jax:
	$(PYTHON) -m pip install $(ON_JAX)
	$(PYTHON) -m pip install --no-deps .

test: $(VENV)/.with-dev $(VENV)/.with-hub-nightly
	$(BIN)/$(PYTEST) -m "not long"

test-long: $(VENV)/.with-dev $(VENV)/.with-hub-nightly
	$(BIN)/$(PYTEST) -m long

# Rounds of fresh random problems, until one fails or MINUTES have passed. test-long runs the fixed ones.
test-truth: $(VENV)/.with-dev
	end=$$(($$(date +%s) + 60 * $(MINUTES))); \
	while [ $$(date +%s) -lt $$end ]; do $(BIN)/$(PYTEST) --dist load --hypothesis-profile search $(TRUTH) || exit 1; done

test-jax: $(VENV)/.with-dev $(VENV)/.with-jax
	KERAS_BACKEND=jax $(BIN)/$(PYTEST) -m "numerical and not slow_on_jax"

test-without-tensorflow: $(VENV)-jax/.installed
	! $(VENV)-jax/bin/python -c "import tensorflow" 2>/dev/null
	KERAS_BACKEND=jax $(VENV)-jax/bin/pytest -q $(addprefix tests/,$(WITHOUT_TENSORFLOW))

test-slow: $(VENV)/.with-dev $(VENV)/.with-hub-nightly $(VENV)/.with-jax
	KERAS_BACKEND=jax $(BIN)/$(PYTEST) -m slow_on_jax

# The lowest versions that setup.cfg admits. CI runs test-oldest-brief, the tests that lean most on other libraries.
test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/$(PYTEST) $(ONLY)

test-oldest-brief:
	$(MAKE) test-oldest ONLY="$(addprefix tests/,$(BRIEF))"

test-wheel:
	PYTHON=$(PYTHON) tests/installed.sh

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes site/. A broken link or anchor fails it.
docs: $(VENV)/.with-docs
	$(BIN)/zensical build --strict --clean

# make bench ONLY="pgd coverage" runs some of them.
bench: $(VENV)/.with-dev $(VENV)/.with-bench
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m benchmarks $(ONLY)

# In the present environment, which has the GPU's build of TensorFlow or JAX. KERAS_BACKEND chooses.
bench-gpu:
	TF_CPP_MIN_LOG_LEVEL=3 $(PYTHON) -m benchmarks gpu

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(call install,$(VENV),--editable .)
	@touch $@

# Resolved apart from the test tools, which have no lower bounds and must not raise ours.
$(VENV)-oldest/.installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip compile --quiet --python $(@D)/bin/python --resolution lowest-direct setup.cfg -o $(@D)/lowest.txt
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --constraint $(@D)/lowest.txt --editable ".[dev]"
	@touch $@

$(VENV)-jax/.installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	$(call install,$(@D),$(ON_JAX) hypothesis pytest tensorboard)
	@touch $@

$(VENV)/.with-%: $(VENV)/.installed
	$(call install,$(VENV),--editable ".[$*]")
	@touch $@
