# Each target sets up what it needs in a virtual environment first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The release that the project is tested with. The package itself accepts a range.
TORCH ?= torch==2.13.0
OLDEST_LIGHTNING := lightning==2.4.0
CORE_TESTS := tests/faults/test_kills.py tests/faults/test_resume.py tests/faults/test_start.py \
	tests/faults/test_bugs.py tests/plugin/test_evaluation.py tests/plugin/test_patches.py
# Many tests spend their time waiting for a timeout to fire, so even two cores have room for three.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile
# Where PYTHONDONTWRITEBYTECODE is set, each interpreter that a test starts would compile all of this anew.
COMPILE := $(BIN)/python -m compileall -q lightning_ft examples benchmarks simulation tests

.PHONY: example test test-simulated-gpu test-cluster test-oldest test-old-name test-script test-ecosystem lint format benchmark

example: $(VENV)/.installed
	$(BIN)/python examples/mingpt/train.py faults=kill $(ARGS)

test: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) -m 'not slow_script' --ignore tests/cluster $(ARGS)
	$(if $(ARGS),,$(MAKE) test-simulated-gpu)

# In a process of their own, since the devices have to be there before torch is imported.
test-simulated-gpu: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.gpu.simulated -m pytest --numprocesses 3 --dist load tests/gpu $(ARGS)

# Network namespaces as machines, and SLURM and torchrun.
test-cluster: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) tests/cluster $(ARGS)

# The core tests at the other end of the declared range, from a folder that shadows the installed Lightning.
test-oldest: $(VENV)/.installed-for-development
	test -d $(VENV)/$(subst ==,-,$(OLDEST_LIGHTNING)) || \
		$(BIN)/pip install --quiet --no-deps --target $(VENV)/$(subst ==,-,$(OLDEST_LIGHTNING)) $(OLDEST_LIGHTNING)
	PYTHONPATH=$(abspath $(VENV))/$(subst ==,-,$(OLDEST_LIGHTNING)) $(PYTEST) $(CORE_TESTS) $(ARGS)

# The core tests with `pytorch_lightning` in place of `lightning.pytorch`, from a copy.
test-old-name: $(VENV)/.installed-for-development
	rm -rf build/old-name && mkdir -p build/old-name && cp -r tests pyproject.toml build/old-name
	find build/old-name -name '*.py' -exec sed -i -e 's/lightning\.pytorch/pytorch_lightning/g' \
		-e 's/lightning\.fabric/lightning_fabric/g' -e '/plugin\.callbacks/!s/lightning_ft\.plugin\./lightning_ft.plugin_twin./g' {} +
	cd build/old-name && $(PYTEST) $(filter-out %/test_patches.py,$(CORE_TESTS)) $(ARGS)

# The core tests of faults, with replicas that run a script again. Each of those takes seconds to start.
test-script: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) --dist load -m slow_script tests/plugin/test_scripts.py
	LIGHTNING_FT_START_METHOD=script $(PYTEST) --dist load $(filter tests/faults/%,$(CORE_TESTS)) $(ARGS)

# Other people's libraries that are too large for `test`. `ARGS='-k quick'` runs one model of each.
test-ecosystem: $(VENV)/.installed-for-development $(VENV)/ecosystem/.installed
	PYTHONPATH=$(abspath $(VENV))/ecosystem $(PYTEST) tests/ecosystem $(ARGS)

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

$(VENV)/ecosystem/.installed: tests/ecosystem/requirements.txt | $(VENV)/.installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) -r $<
	touch $@
