# OpenRLHF and verl, each in an environment of its own, with what they need on a CPU: no vLLM, no flash-attn.

openrlhf_VERSION := 0.11.2
openrlhf_NEEDS := 'ray[default]==2.55.0' transformers==5.15.0 deepspeed==0.19.6 accelerate datasets einops peft \
	pylatexenc setuptools tensorboard torchdata
openrlhf_IMPORTS := deepspeed, peft, torchdata.stateful_dataloader
verl_VERSION := 0.9.1
verl_NEEDS := verl==$(verl_VERSION) transformers==5.9.0 TransferQueue cachetools fastapi orjson pillow uvicorn
verl_IMPORTS := verl.trainer.main_ppo, verl.trainer.ppo.v1

.PHONY: trainers test-engines

trainers: .build/openrlhf/.ready .build/verl/.ready

# Lab hosts cannot write bytecode, so the last step leaves it for the modules that are used.
.build/openrlhf/.ready .build/verl/.ready: .build/%/.ready: | setup
	$(UV) venv -q --allow-existing -p $(VENV)/bin/python $(@D)
	$(VENV)/bin/pip --python $(@D)/bin/python install -q --no-compile --no-deps '$(CPU_TORCH)+cpu' 2>/dev/null \
	  || $(UV) pip install -q -p $(@D) --torch-backend cpu '$(CPU_TORCH)'
	$(UV) pip install -q -p $(@D) '$(CPU_TORCH)' $($*_NEEDS)
	$(UV) pip install -q -p $(@D) --no-deps $*==$($*_VERSION)
	$(@D)/bin/python -m compileall -q $(@D)/lib/python*/site-packages/ray -x 'rllib|/(serve|llm|data|tune|train)/'
	$(@D)/bin/python -c 'import ray.dashboard.head, datasets, $($*_IMPORTS); from transformers import AutoTokenizer'
	touch $@

test-slow: trainers

test-engines: test-setup trainers
	$(PYTEST) -m 'slow or not slow' tests/engines $(ARGS)
