PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test demo

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard src/trimtab/engine/core/*.*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2

# Each run gets a folder of its own, because trimtab never replaces an output.
demo: install
	$(BIN)/trimtab shrink HuggingFaceTB/SmolLM2-135M-Instruct --data sample:python \
		--neurons 1280 --tokens 3072 --out demo/$$(date +%Y%m%d-%H%M%S)
