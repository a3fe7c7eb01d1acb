PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-clusters lint setup

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	mkdir -p demo
	test -d demo/data.zarr || $(BIN)/mcqr-dist simulate demo/data.zarr --rows 1000000 --covariates 7 --responses 2 --noise t2
	$(BIN)/mcqr-dist fit demo/data.zarr --out demo/fit.json

test: setup
	$(BIN)/python -m pytest -n 2

# Real SSH hosts and a real SLURM. Needs root on Debian.
test-clusters: setup
	PYTHON=$(abspath $(BIN))/python tests/real/run

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Long studies and timings: make bench-NAME runs benchmarks/NAME.py.
bench-%: setup
	$(BIN)/python -m pip install --quiet --editable ".[dev,bench]"
	$(BIN)/python -m benchmarks.$* $(ARGS)
