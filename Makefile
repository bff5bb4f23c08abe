PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/installed
	$(BIN)/bi-compile check HuggingFaceTB/SmolLM2-135M-Instruct --only batch --only padding

test: .venv/installed
	TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal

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
