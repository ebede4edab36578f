# Each target sets up what it needs in a virtual environment first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the project is tested with. The package itself accepts a range.
TORCH ?= torch==2.13.0
OLDEST_LIGHTNING := lightning==2.4.0
CORE_TESTS := tests/faults/test_kills.py tests/faults/test_resume.py tests/faults/test_start.py \
	tests/faults/test_bugs.py tests/plugin/test_evaluation.py tests/plugin/test_patches.py
# Many tests spend their time waiting for a timeout to fire, so even two cores have room for three.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile
# Where PYTHONDONTWRITEBYTECODE is set, each interpreter that a test starts would compile all of this anew.
COMPILE := $(BIN)/python -m compileall -q lightning_ft examples benchmarks simulation tests

.PHONY: example test test-oldest lint format benchmark

example: $(VENV)/.installed
	$(BIN)/python examples/mingpt/train.py faults=kill $(ARGS)

test: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) $(ARGS)

# The core tests at the other end of the declared range, from a folder that shadows the installed Lightning.
test-oldest: $(VENV)/.installed-for-development
	test -d $(VENV)/$(subst ==,-,$(OLDEST_LIGHTNING)) || \
		$(BIN)/pip install --quiet --no-deps --target $(VENV)/$(subst ==,-,$(OLDEST_LIGHTNING)) $(OLDEST_LIGHTNING)
	PYTHONPATH=$(abspath $(VENV))/$(subst ==,-,$(OLDEST_LIGHTNING)) $(PYTEST) $(CORE_TESTS) $(ARGS)

lint: $(VENV)/.installed-for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-for-development
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	test -d $(VENV)/peers || \
		$(BIN)/pip install --quiet --no-deps --target $(VENV)/peers -r benchmarks/peers/requirements.txt
	$(BIN)/python -m benchmarks --peers $(VENV)/peers $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-for-development: $(VENV)/.installed tests/requirements-no-deps.txt
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	$(BIN)/pip install --quiet --no-deps -r tests/requirements-no-deps.txt
	touch $@
