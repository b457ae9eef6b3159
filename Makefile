# Every target sets up what it needs. `make test TORCH=torch` takes the newest torch instead of the tested one.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qq '$(TORCH)' -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -qq -e '.[dev]'
	touch $@

demo: .venv/base
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m benchmarks.environments tensorflow mindspore
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)
