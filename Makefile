PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: evidence test test-slow test-all lint setup lock conf

# DVC cannot see MLflow, so the gate is asked again in case a run was withdrawn since its stage ran.
evidence: setup
	dvc repro
	logitproof gate results/checks results/report.txt
	cp results/census.md docs/census.md

# One thread for each worker, so that they do not fight over the cores.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test: setup
	$(PYTEST) -m 'not slow'

test-slow: setup
	$(PYTEST) -m slow

test-all: setup
	$(PYTEST)

lint: setup
	ruff check .
	ruff format --check .
	mypy
	lint-imports

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null || \
		{ echo "Python 3.11, 3.12 or 3.13 is needed, and '$(PYTHON)' is none of them. Name one: make PYTHON=python3.11" >&2; exit 2; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ echo "Python's venv module is needed (Debian: python3-venv)." >&2; exit 2; }
	@$(CXX) --version >/dev/null 2>&1 || \
		{ echo "A C++ compiler is needed to build llama.cpp, and '$(CXX)' does not run (Debian: build-essential)." >&2; exit 2; }
	@git --version >/dev/null 2>&1 || { echo "git is needed by DVC." >&2; exit 2; }
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@echo "Installing. The first build of llama.cpp takes some minutes."
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $(CMAKE_ARGS)" .venv/bin/pip install --quiet -c constraints.txt -e '.[llamacpp,dev]'
	.venv/bin/python -m compileall -q src
	touch $@

# After a change to a check's settings class.
conf: setup
	python -m tests.check_conf

# Needs uv. Keeps the pinned versions that still fit.
lock:
	uv pip compile pyproject.toml --universal --all-extras --python-version 3.11 --no-annotate --quiet -o constraints.txt
