# Each target first sets up $(VENV). Only Python 3.11 to 3.13 and make are needed.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
ONLY ?= models options onnx graphs streams tflite data importers readers

BIN := $(VENV)/bin
# Bytecode is compiled once here, because importing torch without it takes three times as long.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable

.PHONY: demo test lint fuzz benchmark
.DELETE_ON_ERROR:

demo: $(VENV)/.dev build/mean.npy build/small_cnn.npy
	$(BIN)/ethosc compile examples/mean.py --calibration build/mean.npy -o build/mean.pte
	$(BIN)/ethosc compile examples/small_cnn.py --calibration build/small_cnn.npy \
		-o build/small_cnn.pte --report build/small_cnn.html

# One thread for each worker, so that the workers do not fight over the cores.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/.dev
	for name in $(ONLY); do \
		PYTHONPATH=tests/support $(BIN)/python tests/fuzz/fuzz_$$name.py $(ARGS) || exit; \
	done

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

build/%.npy: examples/samples.py | $(VENV)/.dev
	$(BIN)/python examples/samples.py $(@D)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("ethosc needs Python 3.11 to 3.13. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	@echo "Installing ethosc, torch and ExecuTorch in $(VENV). The first time takes a few minutes."
	$(INSTALL) '.[dev]' --quiet
	@touch $@

$(VENV)/.benchmark: $(VENV)/.dev
	$(INSTALL) '.[dev,benchmark]' --quiet
	@touch $@
