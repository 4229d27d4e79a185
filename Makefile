# Every target sets up $(VENV) and builds what has changed. docs/development.md explains them.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# A copy of the requirements last installed: file times change with every checkout.
INSTALLED := $(VENV)/requirements-dev.txt
CXX_SOURCES = $(shell find bench csrc tests -name '*.h' -o -name '*.hpp' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build venv wheel demo test test-full bench bench-peers bench-pytest lint format clean

build: venv
	$(BIN)/python setup.py --quiet build_ext --inplace

venv:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@cmp -s requirements-dev.txt $(INSTALLED) || { \
	  $(BIN)/python -m pip install -r requirements-dev.txt && cp requirements-dev.txt $(INSTALLED); }

wheel: venv
	$(BIN)/python scripts/build_wheel.py $(ARGS)

demo: build
	$(BIN)/python -m sdpa demo

# Idle OpenMP threads must not spin while another test process needs the core.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --dist loadgroup

test: build
	$(PYTEST) $(ARGS)

test-full: build
	$(PYTEST) -m "" --hypothesis-profile=full $(ARGS)

bench: build
	@$(BIN)/python -m pip install --quiet -r requirements-bench.txt
	$(BIN)/python -m bench $(ARGS)

bench-peers: venv
	$(BIN)/python -m pip install -r bench/requirements-peers.txt

bench-pytest: build
	$(BIN)/python -m pytest bench --benchmark-autosave --benchmark-columns=min,median,iqr $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: venv
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

clean:
	rm -rf build dist sdpa.egg-info sdpa/*.so
