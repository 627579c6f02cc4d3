PYTHON ?= python3
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
READY := $(VENV)/.ready
PINS ?= -c constraints.txt

.PHONY: demo backends test test-slow test-real test-wheel test-extras test-oldest test-newest conformance lint \
	format web zoo bench reference

demo: $(READY)
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[onnxruntime]"
	$(BIN)/python examples/tour.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile -m "slow and not download and not exhaustive"

# The tests of `pt2 lower` skip without these, except in CI. OpenVINO's only other requirement is
# the package that reports its usage, which is left out.
backends: $(READY)
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[onnxruntime,executorch]"
	$(BIN)/python -m pip install --quiet --no-deps openvino

# MODELS="resnet50 whisper" picks some of the pretrained models.
test-real: $(READY)
	PT2KIT_MODELS="$(MODELS)" $(BIN)/python -m pytest -m download

test-wheel: $(READY)
	$(BIN)/python -m tests.installed $(PINS)

test-extras: $(READY)
	$(BIN)/python -m tests.installed --extras $(PINS)
	$(BIN)/python -m tests.installed --extras --git $(PINS)

test-oldest:
	$(MAKE) test test-slow PYTHON=python3.10 VENV=.venv-oldest PINS="-c constraints-oldest.txt"

test-newest:
	$(MAKE) test test-slow VENV=.venv-newest PINS="--upgrade torch"

conformance: $(READY)
	$(BIN)/python -m pytest tests/conformance -m "exhaustive or not exhaustive"
	$(BIN)/python -m pytest --ignore tests/conformance -m exhaustive

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

web:
	cd web && npm ci && npm run check && npm run build

zoo: $(READY)
	$(BIN)/python -m tests.zoo

# Compiling first times what an installed package does, even where Python writes no bytecode.
bench: zoo backends
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[bench]"
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ONLY)

reference: $(READY)
	$(BIN)/python -m tests.reference

$(READY): pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@
