# Each target first sets up an environment in .venv, and rebuilds the extensions if their sources have changed.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*/* cpp_templates/sim/*)

.PHONY: demo test fuzz lint

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8

fuzz: .venv/installed
	$(BIN)/python -m tests.fuzz --seeds 0:5000

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[test,lint]'
	touch $@
