PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: install demo test quick pretend-gpu gpu soak lint docs screenshots lock

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 13) else "vlmflow needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/vlmflow demo

test: install
	$(PYTEST)
	$(MAKE) pretend-gpu

pretend-gpu: install
	HF_HUB_OFFLINE=1 $(PYTEST) tests/gpu --pretend-gpu

quick: install
	$(PYTEST) -m 'not slow'

gpu: install
	$(BIN)/python -m benchmarks.gpu docs/gpu.json

FAULTS ?= 200
SEED ?= 0
soak: install
	$(PYTEST) tests/soak --faults $(FAULTS) --soak-seed $(SEED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python docs/config_reference.py > docs/config.md
	$(BIN)/python docs/config_schema.py > docs/config.schema.json
	$(BIN)/python -m benchmarks.gpu_tables

screenshots: install
	SCREENSHOTS=docs/images $(BIN)/pytest tests/operate/test_browser.py tests/operate/test_nights.py \
		--basetemp /tmp/vlmflow-manual

# Pins what is in .venv now. Upgrade a package there first.
lock:
	$(BIN)/pip freeze --exclude-editable > requirements.lock
