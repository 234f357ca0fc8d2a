# Each target sets up what it needs in $(VENV). PYTEST_ARGS is passed on to pytest.
# TORCH=2.11 takes that torch, in an environment of its own; without it, pip takes the newest.
PYTHON ?= python3
VENV ?= .venv$(if $(TORCH),/torch-$(TORCH))
PIN := $(if $(TORCH),"torch==$(TORCH).*")
BIN := $(VENV)/bin
TYPED := build/typed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

.PHONY: demo test test-all test-gpu sanitize fuzz stress models lint clean

demo: $(VENV)/.demo
	$(BIN)/python examples/quickstart.py

# Leaves out the builds and other slow tests. More workers would crowd a small GPU's memory.
test: $(VENV)/.test
	$(PYTEST) --maxprocesses=4 -m "not slow" $(PYTEST_ARGS)

# In `make test test-all`, this runs only the tests that `test` left out.
test-all: $(VENV)/.test
	$(PYTEST) --maxprocesses=4 $(if $(filter test,$(MAKECMDGOALS)),-m slow) $(PYTEST_ARGS)

# The GPU tests alone. Each worker holds about 1 GB of the card's memory for its context and caches.
test-gpu: $(VENV)/.test
	$(PYTEST) --maxprocesses=16 -m gpu $(PYTEST_ARGS)

# The long checks on a GPU; see docs/testing.md. ARGS=--help lists their options.
sanitize fuzz stress models: $(VENV)/.test
	$(BIN)/python tests/trust $@ $(ARGS)

# mypy cannot follow setup.py's mapping of folders, so it reads a copy laid out as installed.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc python -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \
		| xargs $(BIN)/clang-format --dry-run --Werror
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	cp -r python/pmpp $(TYPED) && cp -r csrc triton_ops $(TYPED)/pmpp
	$(BIN)/mypy $(TYPED)/pmpp

clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e ".[cuda]" $(PIN)
	touch $@

$(VENV)/.test: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e ".[cuda,test]" $(PIN)
	touch $@

$(VENV)/.lint: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e ".[lint]" $(PIN)
	touch $@
