# flash-attn and DeepSpeed's optimizers are compiled, so the base has nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Without libibverbs and its providers, NCCL falls back from InfiniBand to TCP and does not say so.
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv wget \
    libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/env
ENV PATH=/opt/env/bin:$PATH

# flash-attn is built against torch, so vLLM, which pins torch, comes first.
ARG MAX_JOBS=8
RUN pip install --no-cache-dir vllm==0.29.0 ninja packaging psutil setuptools wheel
RUN pip install --no-cache-dir --no-build-isolation flash-attn==2.8.3
RUN pip install --no-cache-dir 'openrlhf[vllm]==0.11.2' math-verify modelscope-hub

# KubeRay may start Ray from a login shell, which resets PATH.
RUN echo 'PATH=/opt/env/bin:$PATH' > /etc/profile.d/runtime.sh
