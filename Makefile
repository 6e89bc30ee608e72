# Every target first sets up $(VENV), with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
ACCELERATOR ?= cuda
BIN := $(VENV)/bin
# An accelerator's compiler has an environment of its own: PyTorch brings other NVIDIA libraries.
COMPILER := $(VENV)-$(ACCELERATOR)
PYTEST_FLAGS := -q -n 2 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)
QUICK := -m "not slow and not compiler"
# The TPU library, where it is installed, would otherwise look for a TPU on the network.
export JAX_PLATFORMS ?= cpu
# uv leaves Python to compile what is imported, and that must be kept for the next process.
unexport PYTHONDONTWRITEBYTECODE

, := ,
# $(call install,FOLDER,EXTRAS). uv takes a minute for the several GB that pip takes ten for.
define install
	test -x $(1)/bin/uv || ($(PYTHON) -m venv $(1) && $(1)/bin/pip install -q -c constraints.txt uv)
	$(1)/bin/uv pip install -q --system-certs --python $(1) --constraint constraints.txt --editable ".[$(2)]"
	touch $@
endef

.PHONY: demo test test-all test-compiler coverage lint golden bench install

demo: install
	$(BIN)/paxlite --gin_file=gin/tiny.gin

test: install
	$(PYTEST) $(QUICK)

test-all: $(VENV)/peers
	$(PYTEST) -m "not compiler"

test-compiler: $(COMPILER)/installed
	$(COMPILER)/bin/python -m pytest $(PYTEST_FLAGS) -m compiler

coverage: install
	$(BIN)/coverage run -m pytest $(PYTEST_FLAGS) $(QUICK)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

golden: install
	UPDATE_GOLDEN=1 $(PYTEST) -k golden_form

bench: $(VENV)/peers
	$(BIN)/python benchmarks/speed.py

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	$(call install,$(VENV),dev)

# PyTorch and `transformers`, which only comparisons need, and the client of Weights & Biases.
$(VENV)/peers: $(VENV)/installed
	$(call install,$(VENV),dev$(,)peers$(,)wandb)

$(COMPILER)/installed: setup.cfg constraints.txt
	$(call install,$(COMPILER),dev$(,)$(ACCELERATOR))
