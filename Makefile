# Each target sets up what it needs. Only Python 3.15 or later is required.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST_ARGS ?= -n 3
POSTGRES_VERSIONS ?= 14 18

.PHONY: demo test lint chaos bench matrix
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-embedded
	$(BIN)/pgtasks demo

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the package.
test: $(VENV)/.with-dev
	$(BIN)/python -m compileall -q pgtasks
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/.with-dev
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

matrix: $(VENV)/.with-dev
	set -e; for postgres in $(POSTGRES_VERSIONS); do \
	    echo "PostgreSQL $$postgres"; \
	    PGTASKS_TEST_URL= PGTASKS_POSTGRES_VERSION=$$postgres $(MAKE) test; \
	done

$(BIN)/pip:
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
