# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An interpreter that has PyTorch. By default, PyTorch is installed beside the package.
TORCH_PYTHON ?= $(BIN)/python

NATIVE_SOURCES := $(shell find ffi -type f) CMakeLists.txt
CPP_FILES := $(shell find ffi tests benchmarks -name '*.cc' -o -name '*.h')

.PHONY: demo test check lint bench clean

demo: $(VENV)/installed
	$(BIN)/python examples/train_mlp.py
	$(BIN)/python examples/train_lstm.py

test: $(VENV)/installed
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal

check: $(VENV)/installed
	$(BIN)/pytest -q -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy

bench: $(VENV)/installed
	$(TORCH_PYTHON) -c 'import torch' 2>/dev/null || $(TORCH_PYTHON) -m pip install torch==2.13.0
	$(BIN)/python -m benchmarks --torch-python $(TORCH_PYTHON)
	$(BIN)/python -m benchmarks.properties

clean:
	rm -rf $(VENV) build

$(VENV)/installed: pyproject.toml $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
