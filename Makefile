# The version in .python-version, for which every dependency has a build, or else the default.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c '' 2>/dev/null && echo $(PINNED_PYTHON) || echo python3)
BIN := .venv/bin

.PHONY: demo test thorough lint bench bench-avx2 scale survey accelerator

demo: .venv/.core
	$(BIN)/python launch/train.py --method=zsh

test: .venv/.test
	$(BIN)/python -m pytest -q -n 2

thorough: .venv/.test
	$(BIN)/python -m pytest -q -n 2 -m thorough

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

bench-avx2: .venv/.bench
	XLA_FLAGS=--xla_cpu_max_isa=AVX2 NPY_DISABLE_CPU_FEATURES="AVX512_ICL X86_V4" \
	FAISS_OPT_LEVEL=avx2 FAISS_SIMD_LEVEL=AVX2 $(BIN)/python -m benchmarks search

scale survey accelerator: .venv/.core
	$(BIN)/python -m benchmarks.$@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
