PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CONDA ?= micromamba
# The tests are handed out one at a time, in the order of tests/support/workers.py. WORKERS=0 runs them in one process.
WORKERS ?= auto
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --maxschedchunk 1

.PHONY: install demo test test-slow test-frameworks test-installs conda-environments gpu-check lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --editable ".[tensorrt-rtx]" --group dev
	touch $@

demo: install
	$(BIN)/deploy-rcnn demo

# The real frameworks need an older PyTorch, and MMDetection 2 and 3 exclude each other.
FRAMEWORKS := .frameworks/current/installed .frameworks/mmdet2/installed

.frameworks/current/installed:
	$(CONDA) create --quiet --yes --prefix ./$(@D) --channel conda-forge \
		"detectron2=0.6=cpu*" "mmcv=2.1.0=cpu*" mmdet=3.3.0 "setuptools<80"
	touch $@

.frameworks/mmdet2/installed:
	$(CONDA) create --quiet --yes --prefix ./$(@D) --channel conda-forge \
		"mmcv-full=1.7.1=cpu*" "torchvision=*=cpu*" "yapf<0.40.2" "setuptools<80" pip pycocotools scipy six terminaltables
	$(@D)/bin/python -m pip install --quiet --no-deps mmdet==2.28.2
	touch $@

OLDEST_PYTHON := .frameworks/python310/installed

$(OLDEST_PYTHON):
	$(CONDA) create --quiet --yes --prefix ./$(@D) --channel conda-forge python=3.10 pip
	touch $@

include tests/plugins/environments.mk tests/serving/environments.mk

# These need nothing of .venv, so they can be made while it is.
conda-environments: $(FRAMEWORKS) $(OLDEST_PYTHON) $(TRITON_SERVER)

# `make test ALL=1` adds the three suites below. As one run, they train the demo once and leave no core idle.
test: install $(if $(ALL),conda-environments $(TENSORRT_RELEASES))
	$(PYTEST) $(if $(ALL),--durations 30,-m "not slow and not frameworks and not installs")

test-slow: install
	$(PYTEST) -m slow

test-frameworks: install $(FRAMEWORKS)
	$(PYTEST) -m frameworks

test-installs: install $(OLDEST_PYTHON) $(TRITON_SERVER) $(TENSORRT_RELEASES)
	$(PYTEST) -m installs

# It installs nothing, so that it also runs with no network, on whatever Python has PyTorch.
gpu-check:
	PYTHONPATH=plugins:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m tools.gpu_check $(OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy deploy_rcnn plugins/rcnn_plugins tools
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
