PYTHON ?= python3
BIN := .venv/bin
# check-device installs nothing. It takes the PYTHON that is given, or else .venv's if there is one.
INSTALLED := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))
# It prints --xla, or else says that this Python or machine has no torch_xla.
XLA_FLAG := $(BIN)/python -m util.backends.xla_builds

.PHONY: demo test test-quick lint check-device

demo: .venv/xla.installed
	$(BIN)/python main_pretrain.py $$($(XLA_FLAG))

test: .venv/test.installed
	@$(XLA_FLAG) >/dev/null
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-quick: .venv/test.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not hub and not processes and not xla" \
		tests/data_pipeline tests/models/test_mae.py tests/models/test_loading.py tests/training/test_loop.py \
		tests/test_compatibility.py

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-device:
	$(INSTALLED) -m benchmarks.check_device $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/xla.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[xla]"
	touch $@

.venv/test.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[xla,test,lint]"
	touch $@ .venv/xla.installed
