# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An interpreter that has PyTorch and ONNX Runtime. By default, they are installed beside the package.
TORCH_PYTHON ?= $(BIN)/python
INSTALL ?= $(BIN)/pip install --no-compile
EXTRAS ?= test,lint
# What `make bench` runs, and a regular expression for the names of its cases.
WORK ?= programs inference scripts layers hard_uses properties
ONLY ?=
# Kept between builds, and shared by environments, so that the kernels are compiled once.
BUILD := build/extension
PYTEST := $(BIN)/pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal

# Installing compiles no module to bytecode, so the first import of each must be allowed to keep its own.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := $(shell find ffi tests/native -name '*.cc' -o -name '*.h' -o -name CMakeLists.txt) CMakeLists.txt
CPP_FILES := $(shell find ffi tests benchmarks -name '*.cc' -o -name '*.h')

.PHONY: demo test smoke sanitize check lint docs peers bench amx-model clean

demo: $(VENV)/installed
	$(BIN)/python examples/train_mlp.py
	$(BIN)/python examples/train_lstm.py
	$(BIN)/python examples/train_resnet.py
	$(BIN)/python examples/train_gpt.py

test: $(VENV)/installed
	$(PYTEST) --native-build=$(BUILD)

smoke: $(VENV)/installed
	$(PYTEST) -m 'smoke and not slow'

sanitize: $(VENV)/installed
	$(BIN)/pytest -q -m slow tests/native -k gcc_address

# Sorted by their number of tests, the longest files would start last.
check: peers
	TORCH_PYTHON=$(TORCH_PYTHON) $(BIN)/pytest -q -m slow --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy

# The pages keep their places, so that the same links work in the repository and on the site.
docs: $(VENV)/installed
	rm -rf build/pages
	mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md docs build/pages
	$(BIN)/mkdocs build

peers: $(VENV)/installed
	$(TORCH_PYTHON) -c 'import torch, onnx, onnxruntime' 2>/dev/null || \
	  $(TORCH_PYTHON) -m pip install torch==2.13.0 onnx onnxruntime

bench: peers
	$(BIN)/python -m benchmarks $(WORK) --only '$(ONLY)' --torch-python $(TORCH_PYTHON)

# The model's tile products wait for each other in r15.
amx-model: $(VENV)/installed
	g++ -std=c++20 -O3 -ffixed-r15 -Iffi benchmarks/amx_model.cc $(BUILD)/ffi/liblayers.a -o build/amx_model
	build/amx_model

clean:
	rm -rf $(VENV) build

$(VENV)/installed: pyproject.toml $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet --editable '.[$(EXTRAS)]' \
	  --config-settings=build-dir=$(BUILD) --config-settings=cmake.define.JAX_XSMM_NATIVE_TESTS=ON
	touch $@
