PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# The pinned releases need Python 3.11. An older one gets the newest that it can run.
PINS = $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info >= (3, 11)))')
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test drills gpu lint install

run: install
	$(BIN)/polystage serve $(MODEL) $(ARGS)

test: install
	$(PYTEST) -m 'not drill' $(ARGS)

drills: install
	$(PYTEST) -m 'drill and not long' $(ARGS)

# In the environment that has the card's torch, since make install would bring Ray and a torch of its own.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p polystage -p benchmarks
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PINS) --editable '.[dev]'
	touch $@
