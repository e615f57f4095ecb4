# Everything runs in .conda/, which `make env` builds with the micromamba, mamba or conda on PATH.
PREFIX := $(CURDIR)/.conda
BIN := "$(PREFIX)/bin"
TOOL := $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
# `make env BUILD=cuda` builds for GPUs on a machine that has none. Later calls keep that choice.
BUILT := $(patsubst .conda/.built-%,%,$(wildcard .conda/.built-*))
BUILD := $(or $(BUILT),$(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda,cpu))
ifeq ($(BUILD)$(shell command -v nvidia-smi),cuda)
export CONDA_OVERRIDE_CUDA ?= 12.9
endif

.PHONY: demo test lint env

demo: env
	$(BIN)/gnas demo

test: env
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

lint: env
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

env: .conda/.installed

.conda/.built-$(BUILD): environment.yml
	$(if $(filter cpu cuda,$(BUILD)),,$(error BUILD is cpu or cuda, not $(BUILD)))
	$(if $(TOOL),,$(error Install micromamba, mamba or conda first, such as from https://conda-forge.org/download))
	rm -rf .conda
	mkdir -p build
	sed 's/detectron2=0.6$$/detectron2=0.6=$(BUILD)*/' environment.yml > build/environment.yml
	$(TOOL) env create --yes --quiet --prefix "$(PREFIX)" --file build/environment.yml
	touch $@

.conda/.installed: .conda/.built-$(BUILD) pyproject.toml setup.py
	$(BIN)/python -m pip install --quiet --root-user-action=ignore --no-deps --no-build-isolation --editable .
	touch $@
