"""NF4 with double quantization, as QLoRA has it: the format, and bitsandbytes' kernels for it.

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

BLOCK, GROUP = 64, 256  # numbers in a block, and blocks in a group
PARTS = ("packed", "scale_codes", "group_scales", "offset")
PROBE_SHAPE = (288, 128)  # two groups and part of a third
LEVEL_APART = 1e-2  # devices may round a scale, or a number near a threshold, to the next level
CPU = torch.device("cpu")
# The quantiles of a normal distribution, from appendix E of QLoRA (arXiv 2305.14314).
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


def _functional() -> Any:
    library = offline_imports.bitsandbytes()
    if library:
        return library.functional
    raise BadInput(
        'model.quantization = "nf4" needs bitsandbytes, which the runtime lacks; run `clusterctl up` for a '
        'preset, or install "bitsandbytes>=0.51" in a runtime of your own'
    )


@dataclass(frozen=True)
class Nf4Matrix:
    shape: tuple[int, ...]  # outputs and inputs
    packed: Tensor  # two numbers in a byte, row after row
    scale_codes: Tensor  # a byte for each block
    group_scales: Tensor
    offset: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Rounds a matrix on its device."""
        device = weight.device if has_kernels(weight.device.type) else CPU
        return cls(tuple(weight.shape), *(part.to(weight.device) for part in _quantize(weight.to(device))))

    def scales(self) -> Tensor:
        """Returns each block's scale, in fp32."""
        return _scales(self.scale_codes, self.group_scales, self.offset, has_kernels(self.packed.device.type))

    def values(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.packed, self.scales(), self.shape, dtype, has_kernels(self.packed.device.type))

    def checksum(self) -> int:
        parts = (getattr(self, name).view(torch.uint8) for name in PARTS)
        return sum(int(part.sum()) << 40 * place for place, part in enumerate(parts))


def part_sizes(numbers: int) -> list[int]:
    """Returns the length of each of the PARTS."""
    return [math.ceil(numbers / each) for each in (2, BLOCK, BLOCK * GROUP, numbers)]


def dequantize(
    packed: Tensor, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype, by_kernel: bool
) -> Tensor:
    count = math.prod(shape)
    if by_kernel and count % 2 == 0:  # as one row, since blocks run on from one row to the next
        kernel = torch.ops.bitsandbytes.dequantize_4bit.default
        return kernel(packed.view(-1, 1), scales.view(-1), BLOCK, "nf4", (1, count), dtype).view(shape)
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[:count]
    return (
        _times_scales(packed.new_tensor(LEVELS, dtype=torch.float32)[codes.int()], scales, BLOCK)
        .to(dtype)
        .view(shape)
    )


def _scales(codes: Tensor, group_scales: Tensor, offset: Tensor, by_kernel: bool) -> Tensor:
    table = _scale_levels(codes.device)
    if by_kernel:
        kernel = torch.ops.bitsandbytes.dequantize_blockwise.default
        return kernel(codes, group_scales, table, GROUP, torch.float32) + offset
    return _times_scales(table[codes.int()], group_scales, GROUP) + offset


def _times_scales(numbers: Tensor, scales: Tensor, each: int) -> Tensor:
    return numbers * scales.flatten().repeat_interleave(each)[: len(numbers)]


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the PARTS. This is bitsandbytes' `compress_statistics`, but for the sum behind the offset.

    In fp32 that sum depends on the number of threads and on the GPU, so ranks and engines would disagree.
    """
    with _default_stream(weight.device):
        packed, state = _functional().quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
        offset = state.absmax.double().mean().float().view(1)
        table = _scale_levels(weight.device).clone()
        codes, groups = _functional().quantize_blockwise(state.absmax - offset, table, blocksize=GROUP)
    return packed.view(-1), codes, groups.absmax, offset


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """bitsandbytes quantizes on CUDA's default stream, whichever is current. vLLM works on another."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
    torch.cuda.synchronize(device)


@functools.cache
def _scale_levels(device: torch.device) -> Tensor:
    return _functional().create_dynamic_map().to(device)


@functools.cache
def has_kernels(kind: str) -> bool:
    """Whether bitsandbytes is right on this kind of device. If not, the CPU rounds and torch unpacks."""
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
    if not fast_paths.verify(
        "NF4 unpacking", lambda: in_each_dtype(True), lambda: in_each_dtype(False), tolerance
    ):
        return False
    return kind == "cpu" or fast_paths.verify(
        "NF4 rounding",
        lambda: [unpacked(_quantize(weight.to(kind)), False)],
        lambda: [unpacked(rounded, False)],
        LEVEL_APART,
    )
