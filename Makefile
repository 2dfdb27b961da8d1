PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu soak

demo: $(VENV)/.base
	$(BIN)/canter demo

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

gpu: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m bench --device cuda $(ARGS)

soak: $(VENV)/.base
	$(BIN)/python scripts/soak.py --kills 200

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q "$(TORCH)" -e ".[$*]"
	touch $@
