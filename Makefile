# Each target sets up what it needs in .venv. Pass more words in ARGS, as in `make test ARGS="-k signal"`.

PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint integration bench soak

demo: .venv/has-torch
	$(BIN)/rankrun -n 4 examples/train_ddp.py

test: .venv/has-torch .venv/has-tools
	$(BIN)/pytest tests examples --ignore=tests/integration $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

integration: .venv/has-frameworks
	$(BIN)/pytest tests/integration $(ARGS)

bench: .venv/has-frameworks .venv-torchrunx/has-torchrunx
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/has-torch .venv/has-tools
	$(BIN)/python -m benchmarks.soak $(ARGS)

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

# torchrunx is GPL. It is only the benchmark's peer, and is kept apart from rankrun.
.venv-torchrunx/has-torchrunx:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) '$(TORCH)' torchrunx==0.4.0
	touch $@
