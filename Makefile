# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Installs skip bytecode, since most modules are never imported. The rest must then be cached on
# first use, or every process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-windows test-arm64 demo lint bench setup clean

# One BLAS thread a worker: more would only compete for the same cores.
test: $(VENV)/.has-test $(VENV)/.has-bare-anndata
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# The tests under Wine and QEMU. `EXTRA=portability ARGS=tests/test_portability.py` is a short check.
EXTRA ?= test
test-windows test-arm64: test-%: $(VENV)/.has-emulation
	PATH="$(abspath $(BIN)):$$PATH" OPENBLAS_NUM_THREADS=1 \
		.ci/emulated-python $* $(EXTRA) -m pytest -p no:cacheprovider $(ARGS)

demo: $(VENV)/.has-demo
	$(BIN)/python examples/flights.py

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Everything at once, which is quicker than one target's needs after another's.
setup: $(VENV)/.has-dev $(VENV)/.has-bare-anndata
	touch $(addprefix $(VENV)/.has-,test demo lint bench emulation)

clean:
	rm -rf $(VENV) build dist demo-output *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "streamlda needs Python 3.11 or later. Try: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Python 3.11 gets anndata 0.12, whose requirements would take pandas back to 2. It runs on pandas 3.
$(VENV)/.has-bare-anndata: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --no-compile --no-deps anndata
	@touch $@

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: setup.cfg | $(BIN)/pip
	@echo "Installing streamlda[$*] into $(VENV). The first time takes a minute or two."
	@$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	@touch $@
