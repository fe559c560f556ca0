PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# These files record that the environment has what running needs, and what the tests need too.
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard splitserve/kernels/cpu/csrc/*)
PROTOS := $(wildcard proto/splitserve/v1/*.proto)
FAMILY_TESTS := tests/end_to_end/test_family_handoffs.py tests/end_to_end/test_drafting.py \
	tests/checkpoint/test_against_transformers.py
PROTOC = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto $(PROTOS) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

# Without cached bytecode, each of a cluster's processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-full chaos family-check compile-check gpu-check gpu-wheels rdma-check \
	container-check lint format proto install

run: $(RUNNABLE)
	@exec $(BIN)/splitserve up $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-full: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m "full and not slow" $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m pytest -m slow --timeout=1200 --capture=no tests/services tests/end_to_end \
		$(addprefix --ignore=,$(FAMILY_TESTS)) $(ARGS)

family-check: $(INSTALLED)
	$(BIN)/python -m pytest -m "" --timeout=1200 $(FAMILY_TESTS) $(ARGS)

compile-check: $(INSTALLED)
	$(BIN)/python -m pytest -m slow --timeout=1200 --capture=no tests/kernels $(ARGS)

rdma-check: $(INSTALLED)
	@$(BIN)/python -m tests.rdma.check $(ARGS)

container-check: $(INSTALLED)
	@$(BIN)/python -m pytest -m slow -v -s --tb=short --timeout=3600 -p tests.tally \
		tests/containers $(ARGS)

# It needs no network, and uses the environment that `make` set up only if there is one.
gpu-check: CHECK_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(CHECK_PYTHON) tests/gpu/check.py $(ARGS)

gpu-wheels:
	@$(PYTHON) tests/gpu/gather_wheels.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@fresh=$$(mktemp -d) && trap 'rm -rf $$fresh' EXIT && $(call PROTOC,$$fresh) && \
		diff -r -x __pycache__ -x __init__.py $$fresh/splitserve/v1 splitserve/v1 || \
		{ echo "The generated gRPC code is stale: run 'make proto'."; exit 1; }

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

proto: $(INSTALLED)
	$(call PROTOC,.)

install: $(INSTALLED)

# pip would byte-compile every module, one at a time. Python compiles the few that running imports.
define pip_install
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "splitserve needs Python 3.11 or newer: name one with PYTHON=..."; exit 1; }
	@echo "Installing splitserve into $(VENV). The first time takes a minute or two."
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '$(1)'
endef

$(RUNNABLE): $(INSTALL_INPUTS)
	$(call pip_install,.)
	@touch $@

# Tests start hundreds of processes, so here all is compiled ahead. As under pip, a package's file
# that is not valid for this Python is passed over.
$(INSTALLED): $(INSTALL_INPUTS)
	$(call pip_install,.[dev])
	@$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	@touch $(RUNNABLE) $@
