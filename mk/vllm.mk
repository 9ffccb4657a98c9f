# vLLM: a CPU build for the tests, and the check for owners of a GPU. See docs/vllm.md.

VLLM_VERSION := $(shell sed -n 's/.*"vllm==\([0-9.]*\)".*/\1/p' pyproject.toml)
VLLM_ENV := .build/vllm
VLLM_SOURCE := .build/vllm-$(VLLM_VERSION)
VLLM_JOBS ?= 2

.PHONY: vllm-cpu test-vllm gpu-check

vllm-cpu: $(VLLM_ENV)/built

test-vllm: test-setup vllm-cpu
	CLUSTERCTL_TEST_INSTALL=$(CONTROL) $(VLLM_ENV)/bin/pytest -m vllm tests/vllm_engine $(ARGS)

gpu-check: setup
	$(VENV)/bin/python tests/vllm_engine/gpu_check.py $(ARGS)

# Triton goes, because vLLM would take its GPU build for the CPU one.
$(VLLM_ENV)/installed: pyproject.toml | setup system-packages
	$(UV) venv -q --allow-existing -p $(VENV)/bin/python $(VLLM_ENV)
	$(UV) pip install -q -p $(VLLM_ENV) --compile-bytecode -e '.[vllm,dev]' pip setuptools-rust setuptools-scm wheel
	$(UV) pip uninstall -q -p $(VLLM_ENV) triton
	touch $@

# pip asks a source package for its metadata; these variables keep that from compiling anything.
$(VLLM_SOURCE)/setup.py: | $(VLLM_ENV)/installed
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM_VERSION) $(VLLM_ENV)/bin/python -m pip download -q \
		--no-deps --no-binary vllm --no-build-isolation --dest .build vllm==$(VLLM_VERSION)
	tar -xzf $(VLLM_SOURCE).tar.gz -C .build

$(VLLM_ENV)/built: mk/vllm-cpu.make $(VLLM_ENV)/installed $(VLLM_SOURCE)/setup.py
	$(MAKE) -j $(VLLM_JOBS) -C $(VLLM_SOURCE) -f $(abspath $<) PYTHON=$(abspath $(VLLM_ENV))/bin/python
	touch $@
