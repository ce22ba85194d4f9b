PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup run test benchmarks results test-gpu test-gpu-kernels

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "capsnets needs Python 3.11 to 3.13. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

run: setup
	$(BIN)/python run.py $(ARGS)

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

benchmarks: setup
	$(BIN)/python -m benchmarks run $(ARGS)
	$(BIN)/python -m benchmarks tables

results: setup
	$(BIN)/python -m tools.publish

test-gpu: setup
	$(MAKE) test-gpu-kernels PYTHON=$(BIN)/python
	$(BIN)/python run.py task=benchmark trainer=gpu logger=csv
	$(BIN)/python run.py task=benchmark trainer=gpu logger=csv data.batch_size=256

# Installs nothing: PYTHON needs only PyTorch, Triton, lazy-loader and pytest.
test-gpu-kernels:
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu/test_device.py
