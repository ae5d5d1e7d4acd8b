PYTHON ?= python3
TORCH ?= 2.14.1
JOBS ?= 2
BIN := .venv/bin
READY := .venv/ready
ENV := $(if $(filter 2.14.1,$(TORCH)),.venv,.envs/$(TORCH))
# All that the compiled front can affect: it only lets calls pass, counts them and records them.
FRONT_TESTS := tests/front tests/checks tests/rules tests/hooks tests/reroute tests/programs
COMPILED_TESTS := $(wildcard tests/hooks/test_compile*.py) tests/hooks/test_check_indices.py

# Hundreds of test processes import torch, and each would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-front test-compiled test-release test-libraries cpu-half cuda-half front lint docs bench gpu sweep

demo: $(READY)
	@$(BIN)/python examples/demo_labels.py
	@$(BIN)/python examples/demo_nan.py
	@$(BIN)/python -m tests.drygpu examples/demo_fallbacks.py
	@$(BIN)/python -m tests.drygpu examples/demo_memory.py

HALVES = $(MAKE) --no-print-directory -j$(JOBS) cpu-half cuda-half

test: $(ENV)/ready
	$(HALVES) WHICH="not slow"

test-slow: $(ENV)/ready
	$(HALVES) WHICH=slow

test-front: front
	TORCHGUARD_FRONT=1 $(HALVES) WHICH="(not slow or front)" FILES="$(FRONT_TESTS)"

# Each quick test once, and with the front where that can matter.
test-release: test-front
	$(HALVES) WHICH="not slow" FILES="$(FRONT_TESTS:%=--ignore=%)"

# They patch private names of Inductor, so a new torch needs them.
test-compiled: $(ENV)/ready
	$(MAKE) --no-print-directory cpu-half WHICH=slow FILES="$(COMPILED_TESTS)"

test-libraries: .envs/libraries/ready
	$(HALVES) ENV=.envs/libraries FILES=tests/libraries

PYTEST = -m pytest -q -k "$(ONLY)" $(FILES)
OR_NONE_MATCH = $(if $(ONLY),|| test $$? = 5)
cpu-half cuda-half: export OMP_NUM_THREADS := 1
cpu-half cuda-half: export TORCHINDUCTOR_CACHE_DIR := $(CURDIR)/$(ENV)/inductor

cpu-half:
	$(ENV)/bin/python $(PYTEST) -m "not cuda$(if $(WHICH), and $(WHICH))" $(OR_NONE_MATCH)

cuda-half:
	$(ENV)/bin/python -m tests.drygpu $(PYTEST) -m "cuda$(if $(WHICH), and $(WHICH))" $(OR_NONE_MATCH)

# The front that the tests and the benchmarks use stays apart from any that you have built for yourself.
front test-front bench gpu: export XDG_CACHE_HOME := $(CURDIR)/$(ENV)/cache
%/ready: export XDG_CACHE_HOME := $(XDG_CACHE_HOME)

front: $(ENV)/ready
	$(ENV)/bin/python -m tests.drygpu -m torchguard build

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
	$(BIN)/python -m benchmarks.watching
	$(BIN)/python -m tests.drygpu -m benchmarks.front
	$(BIN)/python -m tests.drygpu -m benchmarks.host_time
	$(BIN)/python -m tests.drygpu -m benchmarks.device_counts
	$(BIN)/python -m tests.drygpu -m benchmarks.explaining

gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu

sweep: $(ENV)/ready
	$(ENV)/bin/python -m benchmarks.layouts
	$(ENV)/bin/python -m tests.drygpu -m benchmarks.sweep

$(READY): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile torch==2.14.1 --editable '.[dev]'
	touch $@

# It borrows torch from .venv.
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.envs/libraries/ready: $(READY)
	$(BIN)/python -m venv $(@D)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/venv.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement tests/libraries/requirements.txt
	touch $@

# torch 1.x needs Python 3.8, which pyenv hides unless it is selected. Releases before 2.5 need numpy 1.
.envs/%/ready: $(READY)
	PATH="$$(pyenv prefix 3.8 2> /dev/null)/bin:$$PATH" $(BIN)/uv venv --quiet --clear --seed $(@D) \
		--python $(if $(filter 1.%,$*),3.8,$(BIN)/python)
	$(BIN)/uv pip install --quiet --python $(@D) torch==$* expecttest hypothesis pytest setuptools wheel \
		wrapt '$(if $(filter 1.% 2.0.% 2.1.% 2.2.% 2.3.% 2.4.%,$*),numpy<2,numpy)'
	touch $@
