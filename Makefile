PYTHON ?= python3
TORCH ?= torch==2.14.1
BIN := .venv/bin
READY := .venv/ready
# pyenv hides the Pythons that are not selected, and tox needs 3.8 and 3.11.
PYENV_BINS = $(shell for version in 3.8 3.11; do pyenv prefix $$version 2>/dev/null; done | sed 's|$$|/bin:|' | tr -d '\n')

.PHONY: demo test test-slow test-front front cpu-half cuda-half test-all lint docs bench gpu sweep

demo: $(READY)
	@$(BIN)/python examples/demo_labels.py
	@$(BIN)/python examples/demo_nan.py
	@$(BIN)/python -m tests.drygpu examples/demo_fallbacks.py
	@$(BIN)/python -m tests.drygpu examples/demo_memory.py

test: $(READY)
	$(MAKE) --no-print-directory -j2 cpu-half cuda-half WHICH="not slow"

test-slow: $(READY)
	$(MAKE) --no-print-directory -j2 cpu-half cuda-half WHICH=slow

# The front that the tests and the benchmarks use stays in .venv, apart from any that you have built for yourself.
front test-front bench gpu: export XDG_CACHE_HOME := $(CURDIR)/.venv/cache

front: $(READY)
	$(BIN)/python -m tests.drygpu -m torchguard build

test-front: front
	TORCHGUARD_FRONT=1 $(MAKE) --no-print-directory -j2 cpu-half cuda-half WHICH="(not slow or front)"

cpu-half:
	$(BIN)/python -m pytest -q -m "not cuda and $(WHICH)"

cuda-half:
	$(BIN)/python -m tests.drygpu -m pytest -q -m "cuda and $(WHICH)"

# ENVS=torch-1.5.0,libraries runs only those.
test-all: $(READY)
	PATH="$(PYENV_BINS)$$PATH" $(BIN)/tox run-parallel --parallel 2 --parallel-no-spinner $(if $(ENVS),-e $(ENVS))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror torchguard/front/source/*

docs: $(READY)
	$(BIN)/python -m docs.generate

bench: front
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.going_on
	$(BIN)/python -m tests.drygpu -m benchmarks.front
	$(BIN)/python -m tests.drygpu -m benchmarks.host_time
	$(BIN)/python -m tests.drygpu -m benchmarks.device_counts
	$(BIN)/python -m tests.drygpu -m benchmarks.explaining

gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu

sweep: $(READY)
	$(BIN)/python -m tests.drygpu -m benchmarks.sweep

$(READY): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
