PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test lint pytest exhaustive docs demo

install: .venv/installed

# pip would compile on one core. Some packages hold files that do not compile, which pip passes over too.
.venv/installed: pyproject.toml constraints.txt $(wildcard src/trimtab/*/core/*.*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|plotly|wandb|statsmodels|nltk)/' .venv/lib src || true
	touch $@

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

exhaustive: install
	$(BIN)/pytest --numprocesses 2 -m exhaustive

docs: install
	$(BIN)/python docs/make_flags.py
	$(BIN)/python docs/make_families.py

# Each run gets a folder of its own, because trimtab never replaces an output.
demo: OUT := demo/$(shell date +%Y%m%d-%H%M%S)/small.gguf
demo: install
	$(BIN)/trimtab shrink HuggingFaceTB/SmolLM2-135M-Instruct --data sample:python --size 85MB --effort quick --out $(OUT)
	$(BIN)/trimtab run $(OUT) --prompt "What is a Python list? Answer in one sentence." --max-tokens 60
