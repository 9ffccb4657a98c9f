"""Speed settings for a process that trains or samples on CPUs. None of them lowers the precision."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# The options of `mallopt`, from glibc's malloc.h.
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
NEVER = -1

KERNELS = "96"  # how many compiled kernels oneDNN may cache
ROUNDING = 1e-3  # in the product below, fp32 errs by about 1e-5 and bf16 by about 0.1
FEW_QUERIES = 512  # below this, oneDNN costs attention more than it saves


def tune() -> None:
    """Configures this process's memory allocator and matrix products for fast computation on CPUs."""
    _keep_freed_memory()
    _multiply_with_onednn()


def uses_onednn() -> bool:
    """Returns True if `tune` has made this process compute its fp32 matrix products with oneDNN."""
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def attention(query: Tensor, *args: Any, **options: Any) -> Tensor:
    """Calls torch's `scaled_dot_product_attention`, on any device, but avoids oneDNN for short sequences.

    oneDNN is turned off for both the forward and the backward pass. It compiles kernels for each new length,
    which takes several times as long as the attention itself.
    """
    matmul = torch.backends.mkldnn.matmul
    if not query.is_cpu or query.shape[-2] >= FEW_QUERIES or not uses_onednn():
        return scaled_dot_product_attention(query, *args, **options)

    def onednn_off(*_: object) -> None:
        matmul.fp32_precision = "none"

    def onednn_on(*_: object) -> None:
        matmul.fp32_precision = "bf16"

    onednn_off()
    try:
        output = scaled_dot_product_attention(query, *args, **options)
    finally:
        onednn_on()
    if output.grad_fn:
        output.grad_fn.register_prehook(onednn_off)
        output.grad_fn.register_hook(onednn_on)
    return output


def _keep_freed_memory() -> None:
    """Makes glibc's malloc keep freed memory for reuse.

    By default it returns every large tensor to the kernel, which must then zero the pages for the next one.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, NEVER)
        mallopt(M_MXFAST, 0)  # or small free blocks would keep large ones from merging


def _multiply_with_onednn() -> None:
    """Makes torch use oneDNN for fp32 matrix products, unless that would lose precision on this CPU.

    On AMD's CPUs oneDNN is much faster than MKL, but torch uses it only if it is allowed to round to bf16.
    Most CPUs then still compute in fp32. A test product finds those that do round, and the setting is undone.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, KERNELS)  # each pack has new shapes, and 1024 kernels take gigabytes

    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact = matrix.double() @ matrix.double()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    if (matrix @ matrix - exact).abs().max() > ROUNDING:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
