PYTHON ?= python3
BIN := .venv/bin
PYTEST := python -m pytest -q -n auto --maxprocesses 12 --dist worksteal
SHARING_CORES := TORCHINDUCTOR_COMPILE_THREADS=1 OMP_WAIT_POLICY=PASSIVE
ELSEWHERE := $(BIN)/uv run --isolated --no-project --with-editable ".[dev]"

.PHONY: demo test test-all test-jobs test-versions test-oldest test-newest lint benchmark

demo: .venv/installed
	$(BIN)/bi-compile check HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --no-compile

test: .venv/installed
	$(SHARING_CORES) $(BIN)/$(PYTEST)

test-all: .venv/installed
	$(SHARING_CORES) $(BIN)/$(PYTEST) -m ""

test-jobs: .venv/installed
	$(SHARING_CORES) $(ELSEWHERE) --with-editable ".[jobs]" $(PYTEST) tests/jobs

test-versions:
	$(MAKE) --keep-going test-oldest test-newest

test-oldest: .venv/installed
	$(SHARING_CORES) $(ELSEWHERE) --with "torch==2.11.*" --with "transformers==5.17.*" --with "numpy<2.4" $(PYTEST)

test-newest: .venv/installed
	$(SHARING_CORES) $(ELSEWHERE) --upgrade $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
