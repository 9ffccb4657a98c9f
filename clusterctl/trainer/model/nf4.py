"""The 4-bit NF4 weight format with double quantization, as in QLoRA, using bitsandbytes' kernels.

Each number is one of 16 levels, times the scale of its block. Each scale is one of 256 levels, times the
scale of its group of blocks, plus an offset.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from clusterctl.common.data import offline_imports
from clusterctl.errors import BadInput
from clusterctl.trainer import fast_paths

BLOCK = 64  # numbers that share one scale
GROUP = 256  # blocks whose scales share one group scale
PARTS = ("packed", "scale_codes", "group_scales", "offset")
PROBE_SHAPE = (288, 128)  # two groups and part of a third
LEVEL_APART = 1e-2  # devices may round a scale, or a number near a threshold, to the next level
CPU = torch.device("cpu")
# The quantiles of a normal distribution, from appendix E of QLoRA (arXiv 2305.14314).
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def _functional() -> Any:
    """Returns the module `bitsandbytes.functional`. Raises BadInput if bitsandbytes is not installed."""
    library = offline_imports.bitsandbytes()
    if library:
        return library.functional
    raise BadInput(
        'model.quantization = "nf4" needs bitsandbytes, which the runtime lacks; run `clusterctl up` for a '
        'preset, or install "bitsandbytes>=0.51" in a runtime of your own'
    )


@dataclass(frozen=True)
class Nf4Matrix:
    """A weight matrix quantized to 4-bit NF4, with the quantized scales that are needed to restore it."""

    shape: tuple[int, ...]  # outputs and inputs
    packed: Tensor  # two numbers in a byte, row after row
    scale_codes: Tensor  # a byte for each block
    group_scales: Tensor  # an fp32 number for each group of blocks
    offset: Tensor  # one fp32 number, which is added to every block's scale

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantizes a matrix to NF4, and returns the result on the matrix's own device."""
        device = weight.device if has_kernels(weight.device.type) else CPU
        parts = [part.to(weight.device) for part in _quantize(weight.to(device))]
        return cls(tuple(weight.shape), *parts)

    def scales(self) -> Tensor:
        """Returns the dequantized scale of each block of 64 weights, as an fp32 tensor of [blocks]."""
        return _scales(self.scale_codes, self.group_scales, self.offset, has_kernels(self.packed.device.type))

    def values(self, dtype: torch.dtype) -> Tensor:
        """Returns the dequantized matrix in `dtype`, as [outputs, inputs]."""
        return dequantize(self.packed, self.scales(), self.shape, dtype, has_kernels(self.packed.device.type))

    def checksum(self) -> int:
        """Returns a checksum of the quantized bytes, for comparing the matrix between processes."""
        checksum = 0
        for index, name in enumerate(PARTS):
            byte_sum = int(getattr(self, name).view(torch.uint8).sum())
            checksum += byte_sum << (40 * index)
        return checksum


def part_sizes(numbers: int) -> list[int]:
    """Returns the length of each of the four tensors (`PARTS`) of an NF4 matrix with this many elements."""
    return [math.ceil(numbers / each) for each in (2, BLOCK, BLOCK * GROUP, numbers)]


def dequantize(
    packed: Tensor, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype, by_kernel: bool
) -> Tensor:
    """Turns packed 4-bit NF4 codes and their blocks' fp32 scales into a matrix of `shape` and `dtype`.

    With `by_kernel` it uses bitsandbytes' kernel where it can, and otherwise plain torch operations.
    """
    count = math.prod(shape)
    if by_kernel and count % 2 == 0:  # as one row, since blocks run on from one row to the next
        kernel = torch.ops.bitsandbytes.dequantize_4bit.default
        return kernel(packed.view(-1, 1), scales.view(-1), BLOCK, "nf4", (1, count), dtype).view(shape)

    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[:count]
    levels = packed.new_tensor(LEVELS, dtype=torch.float32)
    return _times_scales(levels[codes.int()], scales, BLOCK).to(dtype).view(shape)


def _scales(codes: Tensor, group_scales: Tensor, offset: Tensor, by_kernel: bool) -> Tensor:
    """Dequantizes the 8-bit codes of an NF4 matrix's block scales, and returns them in fp32 as [blocks]."""
    table = _scale_levels(codes.device)
    if by_kernel:
        kernel = torch.ops.bitsandbytes.dequantize_blockwise.default
        return kernel(codes, group_scales, table, GROUP, torch.float32) + offset
    return _times_scales(table[codes.int()], group_scales, GROUP) + offset


def _times_scales(numbers: Tensor, scales: Tensor, each: int) -> Tensor:
    """Multiplies each run of `each` consecutive numbers in a flat tensor by that run's scale."""
    return numbers * scales.flatten().repeat_interleave(each)[: len(numbers)]


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantizes a matrix to NF4, and returns the four tensors that `PARTS` names.

    This equals bitsandbytes' `compress_statistics`, except that the offset is averaged in fp64. In fp32 that
    mean depends on the number of threads and on the GPU, so ranks and engines would disagree.
    """
    with _default_stream(weight.device):
        packed, state = _functional().quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
        offset = state.absmax.double().mean().float().view(1)
        table = _scale_levels(weight.device).clone()
        codes, groups = _functional().quantize_blockwise(state.absmax - offset, table, blocksize=GROUP)
    return packed.view(-1), codes, groups.absmax, offset


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """Runs the `with` block on CUDA's default stream, and waits for the GPU before and after it.

    bitsandbytes always quantizes on the default stream, whereas vLLM works on another one.
    """
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
    torch.cuda.synchronize(device)


@functools.cache
def _scale_levels(device: torch.device) -> Tensor:
    """Returns bitsandbytes' table of the 256 values that the 8-bit code of a block's scale can stand for."""
    return _functional().create_dynamic_map().to(device)


@functools.cache
def has_kernels(kind: str) -> bool:
    """Tests once whether bitsandbytes' NF4 kernels give right results on a device type, "cpu" or "cuda".

    If they do not, matrices are quantized on the CPU, and dequantized by plain torch operations.
    """
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(PROBE_SHAPE, generator=generator, dtype=torch.float32, device=CPU)
    rounded = _quantize(weight)

    def unpacked(parts: tuple[Tensor, ...], by_kernel: bool, dtype: torch.dtype = torch.float32) -> Tensor:
        packed, codes, group_scales, offset = (part.to(kind) for part in parts)
        scales = _scales(codes, group_scales, offset, by_kernel)
        return dequantize(packed, scales, PROBE_SHAPE, dtype, by_kernel)

    def in_each_dtype(by_kernel: bool) -> list[Tensor]:
        return [unpacked(rounded, by_kernel, dtype) for dtype in fast_paths.ROUNDING]

    tolerance = fast_paths.ROUNDING[torch.float32]
    dequantizes_right = fast_paths.verify(
        "NF4 unpacking", lambda: in_each_dtype(True), lambda: in_each_dtype(False), tolerance
    )
    if not dequantizes_right:
        return False
    if kind == "cpu":  # the CPU's quantization is the reference
        return True
    return fast_paths.verify(
        "NF4 rounding",
        lambda: [unpacked(_quantize(weight.to(kind)), False)],
        lambda: [unpacked(rounded, False)],
        LEVEL_APART,
    )
