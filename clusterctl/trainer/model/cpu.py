"""Settings for a process that computes on CPUs. None changes the precision."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
NEVER = -1
KERNELS = "96"
ROUNDING = 1e-3  # in the product below, fp32 errs by about 1e-5 and bf16 by about 0.1
FEW_QUERIES = 512  # below this, oneDNN costs attention more than it saves


def tune() -> None:
    _keep_freed_memory()
    _multiply_with_onednn()


def uses_onednn() -> bool:
    """Whether `tune` has given this process's products in fp32 to oneDNN."""
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def attention(query: Tensor, *args: Any, **options: Any) -> Tensor:
    """Is torch's attention, on any device. After `tune` it keeps short sequences off oneDNN, both ways.

    oneDNN compiles kernels for each new length, which takes several times as long as the attention itself.
    """
    matmul = torch.backends.mkldnn.matmul
    if not query.is_cpu or query.shape[-2] >= FEW_QUERIES or not uses_onednn():
        return scaled_dot_product_attention(query, *args, **options)

    def off(*_: object) -> None:
        matmul.fp32_precision = "none"

    def on(*_: object) -> None:
        matmul.fp32_precision = "bf16"

    off()
    try:
        output = scaled_dot_product_attention(query, *args, **options)
    finally:
        on()
    if output.grad_fn:
        output.grad_fn.register_prehook(off)
        output.grad_fn.register_hook(on)
    return output


def _keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, which must then clear its pages for the next."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, NEVER)
        mallopt(M_MXFAST, 0)  # or small free blocks would keep large ones from merging


def _multiply_with_onednn() -> None:
    """On AMD's CPUs oneDNN is much faster than MKL, but torch uses it only if it may round to bf16.

    Most CPUs still compute in fp32. On one that does round, the setting is undone.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, KERNELS)  # each pack has new shapes, and 1024 kernels take gigabytes
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact = matrix.double() @ matrix.double()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    if (matrix @ matrix - exact).abs().max() > ROUNDING:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
