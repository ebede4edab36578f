# Each target sets up what it needs in a virtual environment first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The release that the project is tested with. The package itself accepts a range.
TORCH ?= torch==2.13.0
# The ends of the ranges. The newest torch is not always built for the newest Python, so each has an environment.
CONDA_oldest := python=3.10 'pytorch=2.9.*=cpu_generic*'
PIP_oldest := lightning==2.4.0
CONDA_newest-python := python=3.14 'pytorch=*=cpu_generic*'
CONDA_newest-torch := 'pytorch>=2.14=cpu*'
ENDS := oldest newest-python newest-torch
CORE_TESTS := tests/faults/test_kills.py tests/faults/test_resume.py tests/faults/test_start.py \
	tests/faults/test_bugs.py tests/plugin/test_evaluation.py tests/plugin/test_patches.py
# What rests on the private parts of torch.
TORCH_TESTS := tests/coordinator/test_tcp.py tests/transport/test_records.py tests/plugin/test_fp32_precision.py \
	tests/transport/test_backend.py::test_torchs_headers_still_know_the_settings \
	'tests/sharding/test_kills.py::test_in_steps_two_at_once_in_a_heal_in_validation_and_in_clipping[FSDP]' \
	tests/sharding/test_checkpoints.py::test_one_from_mid_epoch_resumes_exactly
# Many tests spend their time waiting for a timeout to fire, so even two cores have room for three.
PYTEST = $(BIN)/python -m pytest --numprocesses 3 --dist loadfile
# Where PYTHONDONTWRITEBYTECODE is set, each interpreter that a test starts would compile all of this anew.
COMPILE = $(BIN)/python -m compileall -q lightning_ft examples benchmarks simulation tests

.PHONY: example test test-sharding test-simulated-gpu test-simulated-faults test-gpu test-cluster $(ENDS:%=test-%) \
	test-old-name test-script test-ecosystem install-ends lint format benchmark

example: $(VENV)/.installed
	$(BIN)/python examples/mingpt/train.py faults=kill $(ARGS)

test: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) -m 'not slow_script' --ignore tests/cluster --ignore tests/sharding $(ARGS)

# Each of these starts up to eight workers.
test-sharding: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) --dist load tests/sharding $(ARGS)

# In a process of their own, since the devices have to be there before torch is imported.
test-simulated-gpu: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.gpu.simulated -m pytest --numprocesses 3 --dist load tests/gpu $(ARGS)

# The core tests of faults on those devices, of which there are too few for `at_random`.
test-simulated-faults: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.gpu.simulated -m pytest --numprocesses 3 --dist load \
		$(filter tests/faults/%,$(CORE_TESTS)) -k 'not (at_random or fresh_interpreters)' $(ARGS)

# For a machine with GPUs. `SIMULATED=1` tries the command itself without any.
test-gpu: $(VENV)/.installed
	$(BIN)/python $(if $(SIMULATED),-m tests.gpu.simulated -m benchmarks.gpu --tiny,-m benchmarks.gpu)

# Network namespaces as machines, and SLURM and torchrun.
test-cluster: $(VENV)/.installed-for-development
	$(COMPILE)
	$(PYTEST) tests/cluster $(ARGS)

# The core tests at one end of the declared ranges. They need micromamba.
$(ENDS:%=test-%): BIN = $(abspath $(VENV))-$*/bin
$(ENDS:%=test-%): test-%: $(VENV)-%/.installed
	$(COMPILE)
	$(BIN)/python -c 'import sys, torch; print("Python", sys.version.split()[0], "and torch", torch.__version__)'
	PYTHONPATH=$(CURDIR) $(PYTEST) --dist load $(CORE_TESTS) $(TORCH_TESTS) $(ARGS)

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

install-ends: $(ENDS:%=$(VENV)-%/.installed)

# PyPI has only CUDA builds of torch, of several GB. The constraint keeps pip from replacing conda-forge's with one.
# The package itself is not installed, so that this can run beside another install from this folder.
$(ENDS:%=$(VENV)-%/.installed): $(VENV)-%/.installed: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -m pip list --format freeze | grep '^torch==' >$(@D)/constraints.txt
	sed -n '/^dependencies/,/^]/s/^ *"\([^"]*\)".*/\1/p' pyproject.toml >$(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --requirement $(@D)/requirements.txt \
		pytest pytest-timeout pytest-xdist tensorboard $(PIP_$*)
	touch $@
