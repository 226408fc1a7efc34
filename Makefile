PYTHON ?= python$(shell cat .python-version)
OUT ?= build/gpu-check
BIN := .venv/bin
# The hub's client overflows on a timeout of over 24 days, which some machines set to mean none.
export HF_HUB_ETAG_TIMEOUT := 600

# Pairs of torch and torchvision that are known to work together. The package itself takes a wider range.
ifeq ($(shell uname -m),x86_64)
TORCH ?= torch==2.16.0 torchvision==0.29.2
OLD_TRITON := .venv/triton-3.6
else
TORCH ?= torch==2.9.1 torchvision==0.24.1
endif

.PHONY: setup demo test test-long lint gpu-check

setup: .venv/installed
	@$(BIN)/python setup.py --quiet build_ext --inplace

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install $(TORCH) "setuptools>=77" wheel pybind11 ninja
	$(BIN)/pip install --no-build-isolation $(TORCH) --editable ".[dev]"
	touch $@

.venv/triton-3.6: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0

demo: setup
	$(BIN)/fas demo

# The second run repeats the Triton tests under the oldest version that is supported.
test: setup $(OLD_TRITON)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal
ifdef OLD_TRITON
	OMP_WAIT_POLICY=passive PYTHONPATH=$(OLD_TRITON) $(BIN)/pytest -q -n 2 --dist worksteal -k triton tests/ops
endif

test-long: setup
	$(BIN)/pytest -q -m long

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On the Python that a GPU machine comes with, and without installing anything.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) bench/gpu_check.py --out "$(OUT)" --only "$(ONLY)" $(if $(REHEARSE),--rehearse)
