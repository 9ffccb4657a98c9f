# The GPU kernels and Triton, whose interpreter runs them on a CPU. Apart from .venv, where torch would take Triton for a GPU's.
KERNELS_ENV := .build/kernels

test-slow: $(KERNELS_ENV)/triton/__init__.py

$(KERNELS_ENV)/triton/__init__.py: | setup
	$(UV) pip install -q -p $(VENV) --no-deps --target $(KERNELS_ENV) \
	  'triton==3.7.*' 'liger-kernel==0.8.*' 'flash-linear-attention==0.6.*' 'fla-core==0.6.*' einops
