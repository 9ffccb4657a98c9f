# The runtime of the built-in trainer, for [runtime] image and for KubeRay.
# The trainer's own code is not in it: that travels with each job.
#
#   docker build -t clusterctl-trainer .                            for NVIDIA's driver 580 or later
#   docker build -t clusterctl-trainer --build-arg EXTRA=train \
#       --build-arg TORCH=cpu .                                     without GPUs
#   docker build -t clusterctl-trainer --build-arg EXTRA=train \
#       --build-arg TORCH=cu126 .                                   for V100 or P100, or driver 525 to 579
FROM python:3.12-slim

# Triton compiles at run time, and KubeRay's probes may use wget.
# Without libibverbs and its providers, NCCL falls back from InfiniBand to TCP and does not say so.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRA=vllm
ARG TORCH=
COPY . /tmp/source
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode ${TORCH:+--torch-backend "$TORCH"} "/tmp/source[$EXTRA]" \
    && uv pip uninstall --system clusterctl \
    && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
