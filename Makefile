PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-torch lint docs notebooks benchmark

demo: $(VENV)/.runtime
	$(BIN)/python -m fstep.demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# The same against another torch, in an environment of its own: make test-torch VERSION=2.11.0
test-torch:
	$(if $(VERSION),,$(error Name a version of torch: make test-torch VERSION=2.11.0))
	$(MAKE) test TORCH=torch==$(VERSION) VENV=$(VENV)-$(VERSION)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# SHORT=1 takes fewer steps, and leaves the files as they are.
notebooks: $(VENV)/.dev
	SHORT=$(SHORT) $(BIN)/jupyter execute $(if $(SHORT),,--inplace) notebooks/*.ipynb

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.speed $(ARGS)

# torch goes in first, so that no other package chooses its version.
$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/.benchmark: $(VENV)/.runtime
	$(BIN)/python -m pip install --quiet --editable ".[benchmark]"
	touch $@
