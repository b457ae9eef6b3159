# Every target sets up what it needs. `make test TORCH=torch` takes the newest torch instead of the tested one.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# Another PYTHON gets an environment of its own, such as .venv-3.14.6.
VENV := .venv$(if $(filter-out python3,$(PYTHON)),-$(lastword $(shell $(PYTHON) --version)))
BIN := $(VENV)/bin
# These run a second time as other platforms would run them.
CORE := tests/columns tests/native/test_crc.py tests/formats/tfrecord/test_files.py tests/formats/tfrecord/test_wire.py \
	tests/formats/tfrecord/test_values.py tests/formats/mindrecord/test_mindrecord_reading.py \
	tests/formats/text/test_lines.py tests/storage/test_indexes.py tests/dataset/test_workers.py

# Python then compiles just the modules that are used, and each of them once.
unexport PYTHONDONTWRITEBYTECODE
MARKS := not slow

.PHONY: demo oracles test test-all lint bench gpu

$(VENV)/base: pyproject.toml
	@echo 'Installing torch and torchrec_io into $(VENV). This happens once, and can take some minutes.'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -qq --no-compile '$(TORCH)' -e .
	touch $@

$(VENV)/dev: $(VENV)/base
	@echo 'Installing the test tools into $(VENV).'
	$(BIN)/pip install -qq --no-compile -e '.[dev]'
	touch $@

demo: $(VENV)/base
	@echo 'Running the demo. The first run compiles the kernels that it needs.'
	$(BIN)/python examples/demo.py

oracles: $(VENV)/dev
	$(BIN)/python -m benchmarks.environments tensorflow mindspore

test: oracles
	$(BIN)/pytest -q -n 2 --dist worksteal -m '$(MARKS)' $(ARGS)
	$(if $(ARGS),,TORCHREC_IO_PORTABLE=1 $(BIN)/pytest -q -n 2 -m '$(MARKS)' $(CORE))

test-all: MARKS :=
test-all: test

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/dev
	$(BIN)/python -m benchmarks $(ARGS)

# All that needs a GPU or many cores. The tables are printed even if a test fails.
gpu: $(VENV)/dev
	$(BIN)/pytest -q -rs tests/runtime/test_device.py; tests=$$?; \
	$(BIN)/python -m benchmarks training:gpu,threads && exit $$tests
