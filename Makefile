PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
# timm needs torchvision, whose builds each fit one release of torch.
ZOO_TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := $(VENV)/bin
# The tests start Python some hundred times, and each would compile torch's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench gpu soak zoo

demo: $(VENV)/.base
	$(BIN)/canter demo

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

# It installs nothing, so that it runs beside whichever torch a machine with a GPU has.
gpu:
	PYTHONPATH=src $(PYTHON) -m gpu $(ARGS)

soak: $(VENV)/.base
	$(BIN)/python scripts/soak.py --kills 200
	$(BIN)/python scripts/soak.py --kills 200 --stages
	$(BIN)/python scripts/soak_sweep.py --kills 20

zoo: $(VENV)-zoo/.ready
	$(VENV)-zoo/bin/python -m zoo $(ARGS)

$(VENV)-zoo/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)-zoo
	$(VENV)-zoo/bin/pip install -q $(ZOO_TORCH) -e ".[zoo]"
	touch $@

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q $(PIP_OPTIONS) "$(TORCH)" -e ".[$*]"
	touch $@

# Most of these packages' files are never imported, and compiling them all takes longer than installing them.
$(VENV)/.dev: PIP_OPTIONS = --no-compile

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
