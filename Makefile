VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-gpu quick bytecode lint bench soak check-install

run: $(INSTALLED)
	$(BIN)/harness run suites/ablation.yaml

test: lint bytecode
	tests/install_browser.sh $(BIN)/python
	$(BIN)/pytest -n 2 --dist loadgroup

test-gpu: $(INSTALLED)
	$(BIN)/pytest --gpu -n auto --maxprocesses 12

quick: bytecode
	$(BIN)/pytest -n 2 -m "not slow" tests/unit

# With PYTHONDONTWRITEBYTECODE set, each process that a test starts would compile these again.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q harness models

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/harness doctor --speed
	$(BIN)/python -m benchmarks

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak

check-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(PYTHON) --version || { echo "Python $(VERSION) is needed. Name it with make PYTHON=path"; exit 1; }
	test "$$($(BIN)/python --version 2>&1)" = "$$($(PYTHON) --version)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
