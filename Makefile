PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV ?= .venv-cuda
ON_THE_MOCK := $(CUDA_VENV)/bin/python -m tests.gpu.mock
SLOW := $(shell cat tests/slow.txt)
NOT_SLOW := $(SLOW:%='--deselect=%')

.PHONY: demo test test-slow test-operators test-false-alarms test-survey test-torch test-mock-gpu gpu-check gpu-check-on-mock lint docs notebooks benchmark

demo: $(VENV)/.runtime
	$(BIN)/python -m fstep.demo $(ARGS)

test: $(VENV)/.dev
	@$(BIN)/python -m pytest -n 2 --dist worksteal $(NOT_SLOW) $(ARGS)

# What `test` and `test-mock-gpu` leave out, so that CI ends within half an hour.
test-slow: $(VENV)/.dev $(CUDA_VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist worksteal @tests/slow.txt $(ARGS)
	$(ON_THE_MOCK) -m pytest $(patsubst %,'%',$(filter tests/gpu/%,$(SLOW))) $(ARGS)

# All of torch's own samples, and random chains of operators, through a compiled step. It takes
# hours, and goes on where it has stopped: delete the results to begin again.
# A part of it: make test-operators ARGS="--only pool --samples 3 --chains 0"
test-operators: $(VENV)/.dev
	FSTEP_ALL_FAULTS=1 $(BIN)/python -m pytest tests/compiler/test_inductor_faults.py
	mkdir -p build
	$(BIN)/python -m tests.compiler.operators build/operators.jsonl $(ARGS)

# Every model of tests/zoo.py in three precisions, checked against eager code at each call.
test-false-alarms: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/compiler/false_alarms.py $(ARGS)

# The models of docs/models.md through Inductor. PyPI's torchvision needs PyPI's build of torch.
test-survey: $(CUDA_VENV)/.survey
	FSTEP_FULL_SURVEY=1 $(CUDA_VENV)/bin/python -m pytest tests/test_survey.py $(ARGS)

# `make test` against another torch, in an environment of its own: make test-torch VERSION=2.11.0
test-torch:
	$(if $(VERSION),,$(error Name a version of torch: make test-torch VERSION=2.11.0))
	$(MAKE) test TORCH=torch==$(VERSION) VENV=$(VENV)-$(VERSION)

# The GPU tests, on a mock of CUDA that counts launches and computes nothing. For Linux on x86.
test-mock-gpu: $(CUDA_VENV)/.installed
	@$(ON_THE_MOCK) -m pytest -n 2 --dist worksteal tests/gpu $(NOT_SLOW) $(ARGS)

# On a real GPU, with the Python that is there: make gpu-check ARGS="steps demo"
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

gpu-check-on-mock: $(CUDA_VENV)/.installed
	$(ON_THE_MOCK) -m tests.gpu.check --limit 3600 $(ARGS)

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

$(CUDA_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet "$(CUDA_TORCH)"
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable ".[mock-gpu]"
	touch $@

$(CUDA_VENV)/.survey: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m pip install --quiet "$(CUDA_TORCH)" --editable ".[survey]"
	touch $@
