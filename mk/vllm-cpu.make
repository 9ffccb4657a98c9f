# Builds the CPU kernels of vLLM from its source package, beside the official wheel's Python side.
# Run inside the unpacked source, with PYTHON naming the environment's interpreter, and for another
# release than the trainer's, KERNELS its source files.
#
# One AVX2 build serves every x86 machine. It leaves out oneDNN and Triton's CPU fork, which no
# registry supplies: linear layers go to torch, and the model runner is the one vLLM has for Arm.

SITE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
HEADERS := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
TORCH := $(SITE)/torch

KERNELS ?= activation block_table cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu fp8_quant \
	input_batch layernorm mamba_cpu mla_decode pos_encoding sampling_kernels sgl-kernels/fla \
	spec_decode_utils topk_topp_sampler utils bindings
CXXFLAGS := -std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c -DNDEBUG \
	-DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 -DVLLM_NUMA_DISABLED \
	-Icsrc -I$(HEADERS) -I$(TORCH)/include -I$(TORCH)/include/torch/csrc/api/include

# vLLM picks one of three names by the processor's features, and on a newer processor kernels that this build lacks.
NEWER_CPU := torch\.cpu\._is_(avx512_bf16|amx_tile)_supported\(\)
install: kernels.so
	for name in _C _C_AVX512 _C_AVX2; do install kernels.so $(SITE)/vllm/$$name.abi3.so; done
	sed -i -e 's/if .*X86 and not HAS_TRITON:/if False:/' -e 's/\(return not HAS_TRITON\) and .*X86/\1/' \
		$(SITE)/vllm/platforms/cpu.py
	grep -rlE '$(NEWER_CPU)' --include='*.py' $(SITE)/vllm/model_executor/layers | xargs -r sed -i -E 's/$(NEWER_CPU)/False/'

kernels.so: $(KERNELS:%=csrc/cpu/%.o)
	$(CXX) -shared -fopenmp -o $@ $^ -L$(TORCH)/lib -lc10 -ltorch_cpu -ltorch

# The bindings, without the oneDNN block and with the top-k and top-p kernels that Triton would replace.
csrc/cpu/bindings.cpp: csrc/cpu/torch_bindings.cpp
	sed -e '/^  \/\/ Quantization$$/,/^#endif/d' -e 's/^#if !defined(__x86_64__).*/#if 1/' $< > $@

csrc/cpu/cpu_attn.o: csrc/cpu/cpu_attn_dispatch_generated.h
csrc/cpu/cpu_attn_dispatch_generated.h:
	$(PYTHON) csrc/cpu/generate_cpu_attn_dispatch.py
