PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/xla.installed
	$(BIN)/python main_pretrain.py --xla

test: .venv/test.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/xla.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[xla]"
	touch $@

.venv/test.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[xla,test,lint]"
	touch $@ .venv/xla.installed
