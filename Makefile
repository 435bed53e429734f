# Each target sets up what it needs in .venv. Pass more words in ARGS, as in `make test ARGS="-k signal"`.

PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check

PYTHONS ?= 3.10 3.13
OLDER_TORCH ?= 2.6
OLDER_PYTEST ?= 7.4
TEST_TOOLS := psutil pytest-cov pytest-timeout pytest-xdist
TESTS := tests examples --ignore=tests/integration
# Without micromamba the tests of --image skip.
APPTAINER := $(if $(shell command -v micromamba),.venv-apptainer/bin/apptainer)

# `make test` leaves these out. pyproject.toml describes the markers.
LONG := slow or root
# Tests often wait, so they run side by side, and ARGS="-n 0" turns that off. A file stays in one worker,
# since its tests share fixtures, and tests/conftest.py orders the files. Each worker has its own cluster.
PARALLEL := --dist loadfile --no-loadscope-reorder -n

.PHONY: demo test test-all test-exhaustive gpu lint integration bench soak test-pythons test-older

demo: .venv/has-torch
	$(BIN)/rankrun -n 4 examples/train_ddp.py

test: .venv/has-torch .venv/has-tools
	$(BIN)/pytest $(TESTS) -m "not ($(LONG))" $(PARALLEL) 3 $(ARGS)

# In one run, so that quick tests use the time that slow ones wait.
test-all: .venv/has-torch .venv/has-tools $(APPTAINER)
	$(BIN)/pytest $(TESTS) -m "not exhaustive" $(PARALLEL) 5 $(ARGS)
	$(MAKE) integration

test-exhaustive: .venv/has-torch .venv/has-tools
	$(BIN)/pytest $(TESTS) -m exhaustive $(ARGS)

# It installs nothing, so that it runs in a plain checkout. tests/gpu/run.py says what it needs.
gpu:
	$(PYTHON) tests/gpu/run.py $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

integration: .venv/has-frameworks .venv/projects/installed .venv/launchers/installed
	$(BIN)/pytest tests/integration $(PARALLEL) 2 $(ARGS)

bench: .venv/has-frameworks .venv-torchrunx/has-torchrunx
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/has-torch .venv/has-tools
	$(BIN)/python -m benchmarks.soak $(ARGS)

test-pythons: $(PYTHONS:%=.venv-python%/has-tools)
	for version in $(PYTHONS); do .venv-python$$version/bin/pytest tests --ignore=tests/integration -m "not torch" $(ARGS) || exit; done

test-older: .venv-older/has-tools
	.venv-older/bin/pytest $(TESTS) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-rankrun: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/has-torch: | .venv/has-rankrun
	$(BIN)/python $(PIP) '$(TORCH)' numpy
	touch $@

.venv/has-tools: requirements-dev.txt | .venv/has-rankrun
	$(BIN)/python $(PIP) -r $<
	touch $@

.venv/has-frameworks: tests/integration/requirements.txt | .venv/has-torch .venv/has-tools
	$(BIN)/python $(PIP) -r $<
	touch $@

# Each list goes in a folder that only its own tests see, since it would change what the others import.
.venv/%/installed: tests/integration/%.txt | .venv/has-frameworks
	rm -rf $(@D)
	$(BIN)/python $(PIP) --no-deps --no-compile --target $(@D) -r $<
	touch $@

.venv-apptainer/bin/apptainer:
	micromamba create --yes --quiet --prefix ./.venv-apptainer --channel conda-forge 'apptainer=1.4'

# torchrunx is GPL. It is only the benchmark's peer, and is kept apart from rankrun.
.venv-torchrunx/has-torchrunx:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) '$(TORCH)' torchrunx==0.4.0
	touch $@

# The variable lets pyenv's shims find that version.
.venv-python%/has-tools: pyproject.toml
	PYENV_VERSION=$* python$* -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable . pytest $(TEST_TOOLS)
	touch $@

# This takes micromamba, since PyPI's older builds of torch all bring several gigabytes of CUDA.
.venv-older/bin/python:
	micromamba create --yes --quiet --prefix ./.venv-older --channel conda-forge python=3.11 pip numpy 'pytorch-cpu=$(OLDER_TORCH)'

.venv-older/has-tools: pyproject.toml | .venv-older/bin/python
	$(@D)/bin/python $(PIP) --editable . 'pytest==$(OLDER_PYTEST).*' $(TEST_TOOLS) h5py expecttest
	touch $@
