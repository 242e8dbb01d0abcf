# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest/bin/python
PYTEST := -m pytest -n 2 --dist worksteal
# The tests spend their time compiling, so they keep what they compile.
CACHED := JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/compiled

.PHONY: demo test test-slow test-oldest lint benchmark

demo: $(VENV)/.base
	$(BIN)/python train.py --config=configs/quickstart.py

test: $(VENV)/.with-test
	$(CACHED) $(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/.with-test
	$(CACHED) $(BIN)/python $(PYTEST) -m slow

# As on Colab: its packages, then a user's plain install. What that adds goes down to its lower bound.
test-oldest:
	$(PYTHON) -m venv --clear $(VENV)-oldest
	$(OLDEST) -m pip install --quiet --no-compile --requirement tests/colab-packages.txt
	$(OLDEST) -m pip install --quiet --no-compile --editable .
	$(OLDEST) -m pip install --quiet --no-compile --editable ".[test]" $$($(OLDEST) tests/bounds.py)
	CAPSJAX_TEST_OLDEST=1 $(OLDEST) $(PYTEST) -m oldest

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
