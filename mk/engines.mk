# OpenRLHF and verl, each in an environment of its own, with what they need on a CPU. See docs/engines.md.

OPENRLHF_NEEDS := 'ray[default]==2.55.0' transformers==5.15.0 deepspeed==0.19.6 accelerate datasets einops peft \
	pylatexenc setuptools tensorboard torchdata
VERL_VLLM := 0.24.0
VERL_KERNELS := cpu_attn activation layernorm mla_decode pos_encoding sgl-kernels/fla spec_decode_utils utils \
	../moe/dynamic_4bit_int_moe_cpu bindings

# Lab hosts cannot write bytecode, so it is made here.
COMPILE = $(@D)/bin/python -m compileall -q -j 2 -x 'rllib|/tests/' $(@D)/lib >/dev/null || true

.PHONY: trainers test-engines

trainers: .build/openrlhf/.ready .build/verl/.ready

# Without vLLM and flash-attn, for which tests/engines/absent stands in.
.build/openrlhf/.ready: | setup
	$(UV) venv -q --allow-existing -p $(VENV)/bin/python $(@D)
	$(VENV)/bin/pip --python $(@D)/bin/python install -q --no-compile --no-deps '$(CPU_TORCH)+cpu' 2>/dev/null \
	  || $(UV) pip install -q -p $(@D) --torch-backend cpu '$(CPU_TORCH)'
	$(UV) pip install -q -p $(@D) '$(CPU_TORCH)' $(OPENRLHF_NEEDS)
	$(UV) pip install -q -p $(@D) --no-deps openrlhf==0.11.2
	$(COMPILE)
	touch $@

# verl's own pins, less flash-attn, with CPU kernels for its vLLM. That release picks a platform by its version.
.build/verl/.ready: mk/vllm-cpu.make | setup system-packages
	$(UV) venv -q --clear -p $(VENV)/bin/python $(@D)
	$(UV) pip install -q -p $(@D) 'verl[vllm]==0.9.1' trl==0.27.0 orjson $(VLLM_TOOLS)
	$(UV) pip uninstall -q -p $(@D) triton
	$(call vllm-source,$(@D),$(VERL_VLLM))
	$(call vllm-kernels,$(@D),$(VERL_VLLM)) KERNELS='$(VERL_KERNELS)'
	sed -i 's/^Version: $(VERL_VLLM)$$/&+cpu/' $(@D)/lib/python*/site-packages/vllm-*.dist-info/METADATA
	$(COMPILE)
	touch $@

test-slow: trainers

test-engines: test-setup trainers
	$(PYTEST) -m 'slow or not slow' tests/engines $(ARGS)
