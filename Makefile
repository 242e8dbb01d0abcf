# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest/bin/python
COLAB := $(VENV)-colab/bin/python
COMPILER := $(VENV)-compiled/bin/python
# What a user installs goes through pip. The checks' packages go through uv, which is quicker.
PIP := -m pip install --quiet --no-compile
UV := -m uv pip install --quiet
PYTEST := -m pytest -n 2 --dist worksteal
# The tests spend their time compiling, so they keep what they compile.
CACHED := JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/compiled
# Installing writes no bytecode. With this set, every process would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-colab test-compiled lint benchmark

demo: $(VENV)/.base
	$(BIN)/python train.py --config=configs/quickstart.py

test: $(VENV)/.with-test
	$(CACHED) $(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/.with-test
	$(CACHED) $(BIN)/python $(PYTEST) -m "slow and not colab"

# Every dependency at its lower bound.
test-oldest: PYTHON = python3.11
test-oldest:
	$(PYTHON) -m venv --clear $(VENV)-oldest
	$(OLDEST) $(PIP) uv packaging
	$(OLDEST) $(UV) --editable ".[test]" $$($(OLDEST) tests/bounds.py)
	CAPSJAX_TEST_PACKAGES=oldest $(OLDEST) $(PYTEST) -m oldest

# Colab's packages, and on top of them what the notebooks install.
test-colab: PYTHON = python3.13
test-colab:
	$(PYTHON) -m venv --clear $(VENV)-colab
	$(COLAB) $(PIP) uv
	$(COLAB) $(UV) --requirement tests/colab-packages.txt
	$(COLAB) $(PIP) ".[onnx,pretrained]"
	$(COLAB) $(UV) --requirement pyproject.toml --extra test
	CAPSJAX_TEST_PACKAGES=colab $(COLAB) $(PYTEST) -m colab

# Compiles the main steps for GPUs, on Linux and with no card. The tests skip without the compiler,
# so the command comes first.
test-compiled: PYTHON = python3.13
test-compiled:
	$(PYTHON) -m venv --clear $(VENV)-compiled
	$(COMPILER) $(PIP) uv
	$(COMPILER) $(UV) --editable ".[compiled]" pytest pytest-xdist
	$(COMPILER) -m benchmarks.compiled gtsrb_modified --card A100 --card T4
	JAX_PLATFORMS=cpu $(COMPILER) $(PYTEST) tests/test_compiled.py

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "capsjax needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) --editable .
	touch $@

$(VENV)/.benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) --editable ".[benchmark]"
	touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) uv
	$(BIN)/python $(UV) --editable ".[$*]"
	touch $@
