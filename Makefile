PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= .venv-libraries
NEWEST_VENV ?= .venv-newest
START ?= 0
SEEDS ?= 2000
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SITE_PACKAGES := 'import sysconfig; print(sysconfig.get_path("purelib"))'
PYTEST := -m pytest -q -n 2 --dist loadgroup
# uv compiles no bytecode, and the tests start Python many times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all test-newest test-libraries fuzz lint demo bench bench-host bench-link gpu-check package-check

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(ARGS)

# What a new user gets: no constraints, and the newest release of everything, looked up again on each run.
test-newest: $(NEWEST_VENV)/bin/uv
	$< pip install --quiet --python $(NEWEST_VENV)/bin/python --upgrade --editable '.[dev]'
	$< pip list --quiet --python $(NEWEST_VENV)/bin/python | grep -E '^(torch|lightning) '
	$(NEWEST_VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

$(NEWEST_VENV)/bin/uv:
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet uv

# Real Lightning libraries against DDP. They get a venv of their own, which takes torch and the rest from the first.
test-libraries: $(LIBRARIES_VENV)/.installed
	$(LIBRARIES_VENV)/bin/python -m pytest -q tests/libraries/check_libraries.py $(ARGS)

$(LIBRARIES_VENV)/.installed: tests/libraries/requirements.txt $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(LIBRARIES_VENV)
	$(BIN)/python -c $(SITE_PACKAGES) > "$$($(LIBRARIES_VENV)/bin/python -c $(SITE_PACKAGES))/shared.pth"
	$(LIBRARIES_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.differential --start $(START) --seeds $(SEEDS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

demo: $(VENV)/.examples
	$(BIN)/python examples/finetune_lm.py $(ARGS)

# ARGS are the comparison's, so with them it runs alone.
bench: $(VENV)/.bench $(VENV)/.deepspeed
	$(if $(ARGS),,$(BIN)/python -m benchmarks.host)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.compare $(ARGS)
	$(if $(ARGS),,PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.slow_link)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.targets)

bench-host: $(VENV)/.bench
	$(BIN)/python -m benchmarks.host $(ARGS)

bench-link: $(VENV)/.bench $(VENV)/.deepspeed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.slow_link $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

package-check: $(VENV)/.dev
	bash .ci/check-package $(BIN)/python

# torch goes in first, so that no other package chooses its build.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(addprefix $(VENV)/.,dev examples bench deepspeed): $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(INSTALL) --editable '.[$*]'
	touch $@
