PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.ready

.PHONY: demo test test-real conformance lint format zoo bench

demo: $(READY)  ## A tour on a small model; needs no download
	$(BIN)/python examples/tour.py

test: $(READY)  ## The tests that need no network
	$(BIN)/python -m pytest

test-real: $(READY)  ## The tests on pretrained models; MODELS="resnet50 whisper" picks some
	PT2KIT_MODELS="$(MODELS)" $(BIN)/python -m pytest -m download

conformance: $(READY)  ## Every one of torch's example programs and operator samples
	$(BIN)/python -m pytest tests/conformance -m "exhaustive or not exhaustive"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

zoo: $(READY)  ## Export the pretrained models into zoo/
	$(BIN)/python -m tests.zoo

bench: zoo  ## Time pt2kit beside its peers, and rewrite the tables in docs/performance.md
	$(BIN)/python -m benchmarks $(ONLY)

$(READY): pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
