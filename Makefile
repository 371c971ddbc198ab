# ONNX Runtime and Ray, which the tests need, have no build for a newer Python yet.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN = .venv/bin

.PHONY: demo test check benchmark-tools

demo: .venv/installed
	$(BIN)/scoreguard demo

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

check: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These pin old releases of libraries that they do not need here.
benchmark-tools: .venv/installed-test
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip install -q --no-deps adv-lib pyautoattack torchattacks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[test]"
	touch $@
