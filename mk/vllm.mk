# vLLM: a CPU build for the tests, and the check for owners of a GPU. See docs/guides/use-vllm.md and docs/guides/check-your-gpus.md.

VLLM_VERSION := $(shell sed -n 's/.*"vllm==\([0-9.]*\)".*/\1/p' pyproject.toml)
VLLM_ENV := .build/vllm
VLLM_JOBS ?= 2
VLLM_TOOLS := pip setuptools-rust setuptools-scm wheel

# Both take an environment and a version. pip asks a source package for its metadata, and these variables
# keep that from compiling anything.
vllm-source = test -e .build/vllm-$2/setup.py || { VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$2 \
	$1/bin/python -m pip download -q --no-deps --no-binary vllm --no-build-isolation --dest .build vllm==$2 \
	&& tar -xzf .build/vllm-$2.tar.gz -C .build; }
vllm-kernels = $(MAKE) -j $(VLLM_JOBS) -C .build/vllm-$2 -f $(abspath mk/vllm-cpu.make) PYTHON=$(abspath $1)/bin/python

.PHONY: vllm-cpu test-vllm bench-sampler test-main-job gpu-check

vllm-cpu: $(VLLM_ENV)/built

test-vllm: test-setup vllm-cpu
	CLUSTERCTL_TEST_INSTALL=$(CONTROL) $(VLLM_ENV)/bin/pytest -m vllm tests/trainer/sampling tests/gpu_check tests/agents \
	  tests/trainer/rollout tests/control/runs/test_serve.py tests/test_sft_to_serving.py $(ARGS)

bench-sampler: test-setup vllm-cpu
	@$(VLLM_ENV)/bin/python -m benchmarks.sampler_loop $(ARGS)

test-main-job: test-setup vllm-cpu
	CLUSTERCTL_TEST_INSTALL=$(CONTROL) $(VLLM_ENV)/bin/pytest -m main_job -s tests/test_main_job.py $(ARGS)

# GPU_ENV names an environment that already has clusterctl and vLLM, as on a machine with no network.
gpu-check: $(if $(GPU_ENV),,setup)
	$(or $(GPU_ENV),$(VENV))/bin/python -m tests.gpu_check.check $(ARGS)

# Triton goes, because vLLM would take its GPU build for the CPU one.
$(VLLM_ENV)/installed: pyproject.toml | setup system-packages
	$(UV) venv -q --allow-existing -p $(VENV)/bin/python $(VLLM_ENV)
	$(UV) pip install -q -p $(VLLM_ENV) --compile-bytecode -e '.[vllm,dev]' $(VLLM_TOOLS)
	$(UV) pip uninstall -q -p $(VLLM_ENV) triton
	touch $@

$(VLLM_ENV)/built: mk/vllm-cpu.make $(VLLM_ENV)/installed
	$(call vllm-source,$(VLLM_ENV),$(VLLM_VERSION))
	$(call vllm-kernels,$(VLLM_ENV),$(VLLM_VERSION))
	touch $@
