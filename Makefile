# Each target sets up what it needs in .venv, from Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS := -n auto --maxprocesses 4 --timeout 900
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)
NUMBA_KERNELS := tests/ops tests/backends/cpu/test_simd.py -m "not slow" -k "not (numpy or emulated or server or gpu)"
GENERATOR := .venv-generator
OLDEST := .venv-oldest
NEWEST := build/newest
# What depends most on the interpreter: threads, signals, asyncio and system calls.
NEWEST_TESTS := tests/rpc/test_monitoring.py tests/engine/test_cancelled_writes.py \
	tests/client/test_calls.py tests/store/test_beyond_memory.py tests/store/test_lag.py \
	tests/store/disk/test_files.py tests/collection/test_storage.py

.PHONY: demo test test-all lint bench gpu-check generate clean

demo: .venv/installed-demo  ## Filtered, hybrid and grouped search of Python's docstrings.
	$(BIN)/python client/examples/search_docstrings.py

test: .venv/installed-dev  ## Needs only Python and a C++ compiler.
	$(PYTEST) -m "not slow"

test-all: test test-slow test-oldest test-newest  ## Also needs the tools that .ci/run installs.

.PHONY: test-slow
test-slow: .venv/installed-test-all $(GENERATOR)/installed
	$(PYTEST) -m slow
	NUMBA_BOUNDSCHECK=1 $(PYTEST) $(NUMBA_KERNELS)
	NUMBA_CPU_NAME=generic $(PYTEST) $(NUMBA_KERNELS)

.PHONY: test-oldest
test-oldest: $(OLDEST)/installed  ## `make test` with each dependency at its floor. Python 3.11 or 3.12.
	$(OLDEST)/bin/pytest $(PYTEST_FLAGS) -m "not slow"

.PHONY: test-newest
test-newest: $(NEWEST)/installed  ## A few tests on conda-forge's newest Python. Needs micromamba.
	$(NEWEST)/bin/pytest $(PYTEST_FLAGS) -m "not slow" -k "not numba" $(NEWEST_TESTS)

lint: .venv/installed-test-all  ## Needs buf.
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_overrides.py
	buf lint protos
	buf breaking protos --against protos/baseline.binpb

.PHONY: baseline
baseline:  ## After adding to the protos, so that `make lint` guards the additions too.
	buf breaking protos --against protos/baseline.binpb
	buf build protos --exclude-source-info --output protos/baseline.binpb

bench: .venv/installed-bench  ## Every workload beside its peers. BENCH="-k knn" picks some. pgvector needs micromamba.
	$(BIN)/python -m bench.prepare
	$(BIN)/python -m bench $(BENCH)

gpu-check:  ## Needs a GPU, and the packages that docs/cuda.md names. STAGES=tests picks one.
	$(PYTHON) -m bench.gpu.stages $(STAGES)

generate: .venv/installed-dev $(GENERATOR)/installed  ## After editing a proto.
	$(GENERATOR)/bin/python scripts/generate.py
	$(BIN)/python scripts/signatures.py

clean:
	rm -rf .venv $(GENERATOR) $(OLDEST) build

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(GENERATOR)/installed: scripts/generator-requirements.txt
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/pip install --quiet --requirement $<
	touch $@

$(NEWEST)/installed: pyproject.toml
	micromamba create -q -y -p $(abspath $(NEWEST)) --override-channels -c conda-forge python pip
	$(NEWEST)/bin/pip install --quiet --editable . psutil pytest pytest-timeout pytest-xdist
	touch $@

$(OLDEST)/installed: pyproject.toml scripts/floors.py
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) scripts/floors.py > $(OLDEST)/floors.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[dev]"
	touch $@
