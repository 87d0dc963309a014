# The first of these that is Python 3.11 or newer. To choose another: make run PYTHON=/path/to/python
PYTHON ?= $(shell for p in python3 python python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
TASK ?= gemm_fp16
BIN := .venv/bin

.PHONY: run test test-quick test-gpu lint
# A Python that is named must be heeded, even if .venv is there already.
ifeq ($(origin PYTHON),command line)
.PHONY: .venv/ready .venv/ready-dev
endif

run: .venv/ready
	@$(BIN)/python -m graph.run --task "$(TASK)" $(ARGS)

# Reordering would leave the files of a few long tests for last, and one core idle.
test: .venv/ready-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# All that starts no worker, compiler or other program.
test-quick: .venv/ready-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

# One process for each three cores: a test's judge has runners and compilers of its own.
test-gpu: .venv/ready-dev
	$(BIN)/python -m pytest --numprocesses $$(($$(nproc) < 3 ? 1 : $$(nproc) / 3)) --dist worksteal -m gpu $(ARGS)

lint: .venv/ready-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -m mypy -p benchmarks -p examples -p scripts

.venv/ready .venv/ready-dev: pyproject.toml scripts/make_venv.py
	@test -n "$(PYTHON)" || { echo "flopsmith needs Python 3.11 or newer. Name one: make PYTHON=PATH"; exit 1; }
	@"$(PYTHON)" scripts/make_venv.py $(if $(findstring -dev,$(@F)),dev,anthropic google)
	@touch .venv/ready $@
