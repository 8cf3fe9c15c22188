PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest/bin
PEERS := .venv-peers/bin
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
WORKERS ?= 2
PYTEST := pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: test test-all test-lowest lint docs demo peers bench

test: lint
	$(ONE_THREAD) $(BIN)/$(PYTEST)

test-all: lint
	$(ONE_THREAD) $(BIN)/$(PYTEST) -m ""

# The same tests, with each dependency at the lowest version that pyproject.toml declares.
test-lowest: .venv-lowest/installed
	$(ONE_THREAD) $(LOWEST)/$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/zensical build --clean --strict

demo: .venv/installed
	$(BIN)/dubito demo

peers: .venv-peers/installed .venv-peers/bde-installed

# make bench ARGS="suite --only case"
bench: peers
	$(PEERS)/python -m benchmarks $(ARGS)

.venv/bin/python .venv-lowest/bin/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

# PyTorch goes in first, so that no other package chooses its build.
.venv/installed: pyproject.toml constraints.txt | .venv/bin/python
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-lowest/installed: pyproject.toml | .venv-lowest/bin/python
	grep -oE '[a-z0-9-]+>=[0-9.]+' $< | sed 's/>=/==/' > .venv-lowest/constraints.txt
	$(LOWEST)/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev]"
	touch $@

# benchmarks/README.md says why the peers go in without their declared dependencies.
.venv-peers/installed: pyproject.toml constraints.txt benchmarks/requirements.txt | .venv-peers/bin/python
	$(PEERS)/pip install --quiet --constraint constraints.txt torch
	$(PEERS)/pip install --quiet --no-deps --requirement benchmarks/requirements.txt
	$(PEERS)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv-peers/bde-installed: benchmarks/requirements-bde.txt | .venv-peers/bin/python
	$(PEERS)/pip install --quiet --no-deps --upgrade --target .venv-peers/bde --requirement $<
	touch $@
