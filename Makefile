# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-newest lint benchmark

demo: $(VENV)/.base
	$(BIN)/python train.py --config=configs/quickstart.py

# These tests spend their time compiling. The slow ones run fully optimised code.
test: $(VENV)/.with-test
	XLA_FLAGS="--xla_backend_optimization_level=1 $$XLA_FLAGS" $(PYTEST) -m "not slow"

test-slow: $(VENV)/.with-test
	$(PYTEST) -m slow

# Python 3.13 gets a newer JAX and Flax than 3.11 can.
test-newest: PYTHON = python3.13
test-newest:
	rm -rf .venv-newest
	$(MAKE) test PYTHON=$(PYTHON) VENV=.venv-newest

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

benchmark: $(VENV)/.with-benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "capsjax needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
