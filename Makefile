# Needs only Python 3.11 or newer, with pip. Every target sets up what it needs in .venv.
# PYTHON names the interpreter, and NEWER_PYTHON that of test-newest and test-gpu. Without them,
# scripts/install.py picks one.
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
INSTALL = PYTHON='$(PYTHON)' $(or $(PYTHON),python3) scripts/pythons.py -m scripts.install
# constraints.txt pins the versions for Python 3.11. A newer Python takes the newest JAX.
PINS = $$($(BIN)/python -c 'import sys; print("-c constraints.txt" * (sys.version_info < (3, 12)))')
WORKERS ?= 2
PYTEST = -m pytest -n $(WORKERS) --dist worksteal
# Status 5 is that of no tests, and ARGS may select none for one of the passes.
GPU_PASS = { .venv-cuda/bin/python $(PYTEST) tests/gpu $(1) $(MARKS) $(ARGS) || test $$? = 5; }

.PHONY: setup praxis train test test-bucket test-full test-newest test-gpu lint typecheck always

setup: $(VENV)/installed

train: setup
	$(BIN)/python main.py --exp=Quickstart $(ARGS)

test: praxis
	$(BIN)/python $(PYTEST) --ignore tests/bucket $(ARGS)
	$(if $(ARGS),,$(MAKE) test-bucket)

# gs:// on an emulator, cut off from the network. With status 77, the script has said why not.
test-bucket: setup
	$(BIN)/python scripts/loopback_only.py $(BIN)/python $(PYTEST) tests/bucket $(MARKS) $(ARGS) \
	|| test $$? = 77

test-full: praxis $(VENV)/oracle-installed
	$(BIN)/python $(PYTEST) --ignore tests/bucket -m '' $(ARGS)
	$(MAKE) test-bucket MARKS="-m ''"
	$(MAKE) test-newest
	$(MAKE) test-gpu MARKS="-m ''"

# The newest JAX and libtpu, which is what an installation gets today.
test-newest:
	$(MAKE) test PYTHON='$(NEWER_PYTHON)' VENV=.venv-newest INSTALL_FLAGS=--newest

# Needs no GPU. The first pass compiles for GPUs. The second runs the kernels, on a Hopper GPU or in
# the interpreter. With status 77, the installer has said why neither can be done. STRICT=1 makes
# that a failure, and kernels' tests that were only skipped too.
test-gpu: override PYTHON := $(or $(NEWER_PYTHON),$(PYTHON))
test-gpu:
	@if $(INSTALL) .venv-cuda --gpu-tests; \
	then $(call GPU_PASS,--kernels=none) \
	&& $(call GPU_PASS,--kernels=only $(if $(STRICT),--require-kernels)); \
	else test $$? = 77 $(if $(STRICT),&& false); fi

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy needs the layout of the installed package, so it gets one made of links.
typecheck: setup
	rm -rf build/typing
	mkdir -p build/typing/paxml_moe
	ln -s "$(CURDIR)"/paxml_moe/[!_]* "$(CURDIR)"/paxml_moe/__*.py build/typing/paxml_moe/
	ln -s "$(CURDIR)"/layers "$(CURDIR)"/tasks "$(CURDIR)"/experiments build/typing/paxml_moe/
	cd build/typing && "$(abspath $(BIN))"/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache paxml_moe

praxis: $(VENV)/praxis-installed

# The installer looks at the host and the Python each time, and writes this file only if it installs.
$(VENV)/installed: always
	@$(INSTALL) $(VENV) $(INSTALL_FLAGS)

# Praxis pins a JAX that is too old for explicit sharding, so it goes in without its pins.
$(VENV)/praxis-installed: $(VENV)/installed
	$(PIP) --no-deps praxis==1.4.0 lingvo==0.14.2
	$(PIP) $(PINS) --no-warn-conflicts sympy einops jaxtyping typeguard chex
	touch $@

$(VENV)/oracle-installed: $(VENV)/installed
	$(PIP) $(PINS) --no-warn-conflicts torch transformers peft lm-eval bitsandbytes
	$(PIP) $(PINS) --no-deps trl
	touch $@
