# Needs only Python 3.11 or newer, with pip. Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# constraints.txt pins the versions for Python 3.11. A newer Python takes the newest JAX.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info < (3, 12)))')
WORKERS ?= 2
NEWER_PYTHON ?= python3.12

.PHONY: setup praxis train test test-full test-newest lint typecheck

setup: $(VENV)/installed

train: setup
	$(BIN)/python main.py --exp=Quickstart $(ARGS)

test: praxis
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-full: praxis $(VENV)/oracle-installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m '' $(ARGS)
	$(MAKE) test-newest

# The newest JAX and libtpu, which is what an installation gets today.
test-newest:
	$(MAKE) test PYTHON=$(NEWER_PYTHON) VENV=.venv-newest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy needs the layout of the installed package, so it gets one made of links.
typecheck: setup
	rm -rf build/typing
	mkdir -p build/typing/paxml_moe
	ln -s "$(CURDIR)"/paxml_moe/[!_]* "$(CURDIR)"/paxml_moe/__*.py build/typing/paxml_moe/
	ln -s "$(CURDIR)"/layers "$(CURDIR)"/tasks "$(CURDIR)"/experiments build/typing/paxml_moe/
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache paxml_moe

praxis: $(VENV)/praxis-installed

$(VENV)/installed: setup.py constraints.txt scripts/install.py
	$(PYTHON) -m scripts.install $(VENV)
	touch $@

# Praxis pins a JAX that is too old for explicit sharding, so it goes in without its pins.
$(VENV)/praxis-installed: $(VENV)/installed
	$(PIP) --no-deps praxis==1.4.0 lingvo==0.14.2
	$(PIP) $(PINS) --no-warn-conflicts sympy einops jaxtyping typeguard chex
	touch $@

$(VENV)/oracle-installed: $(VENV)/installed
	$(PIP) $(PINS) --no-warn-conflicts torch transformers
	touch $@
