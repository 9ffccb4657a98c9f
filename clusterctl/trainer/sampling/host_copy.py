"""A node's one copy of the policy's weights, in host memory that all its processes can map."""

import ctypes
import math
import mmap
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from clusterctl.node import limits
from clusterctl.trainer.sampling import patches
from clusterctl.trainer.tensor_stream import Metadata

PIECE_BYTES = 2 << 20  # of a tensor: what one thread compares, patches or hashes at a time
ALIGNMENT = 64
THREADS = 8
SPARE = 0.2  # of a node's memory, which a large copy must leave free. Ray kills processes at 0.05
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Item = TypeVar("Item")
Result = TypeVar("Result")


class CopyAddress(NamedTuple):
    """Where another process of the node finds a copy."""

    path: str
    name: str
    metadata: Metadata


class HostCopy:
    """The memory has no name in /dev/shm, so that folder's size is no limit, and a kill leaks nothing."""

    def __init__(self, descriptor: int, address: CopyAddress) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.address = address
        self.tensors: dict[str, Tensor] = {}
        self.pieces: list[np.ndarray] = []
        self.first_piece: dict[str, int] = {}
        memory = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
        start = 0
        for name, dtype, shape in address.metadata:
            size = math.prod(shape) * dtype.itemsize
            self.tensors[name] = memory[start : start + size].view(dtype).view(shape)
            self.first_piece[name] = len(self.pieces)
            self.pieces += [piece.numpy() for piece in _split(self.tensors[name])]
            start += _aligned(size)

    @classmethod
    def create(cls, metadata: Metadata) -> Self:
        """Returns a copy of zeros. Raises OSError if the node cannot hold one."""
        size = sum(_aligned(math.prod(shape) * dtype.itemsize) for _, dtype, shape in metadata)
        _check_room(size)
        name = f"weights-{uuid.uuid4().hex}"
        libc = ctypes.CDLL(None, use_errno=True)  # not every build of Python has `os.memfd_create`
        descriptor = libc.memfd_create(name.encode(), 1)
        if descriptor < 0:  # 1: closed on exec
            raise OSError(ctypes.get_errno(), "memfd_create is refused")
        os.ftruncate(descriptor, max(size, ALIGNMENT))
        return cls(descriptor, CopyAddress(f"/proc/{os.getpid()}/fd/{descriptor}", name, metadata))

    @classmethod
    def open(cls, address: CopyAddress) -> Self:
        """Maps another process's copy. Raises OSError if that process is out of sight."""
        if address.name not in os.readlink(address.path):  # noqa: PTH115
            raise OSError(f"{address.path} is another process's file")
        return cls(os.open(address.path, os.O_RDWR), address)

    def numbered(self, name: str, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Cuts a tensor as the copy's own of that name is cut, and yields each piece with its number."""
        own = self.tensors[name]
        assert (tensor.dtype, tensor.shape) == (own.dtype, own.shape), name
        return enumerate(_split(tensor), self.first_piece[name])

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes those of the tensors whose names and shapes it knows."""
        for name, tensor in tensors:
            if name in self.tensors and self.tensors[name].shape == tensor.shape:
                self.tensors[name].copy_(tensor)

    def digests(self) -> list[int]:
        return in_threads(patches.digest, self.pieces)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """NumPy, zstd and xxHash all release the interpreter's lock."""
    with ThreadPoolExecutor(min(THREADS, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(function, items))


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    integers = tensor.detach().contiguous().view(-1).view(INTEGERS[tensor.itemsize])
    return integers.split(PIECE_BYTES // tensor.itemsize) if len(integers) else ()


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _check_room(size: int) -> None:
    free = free_memory()
    limit = limits.memory()
    if size + min(size, SPARE * limit) > free:
        raise OSError(
            f"a copy of the weights takes {size / 2**30:.1f} GiB of host memory, "
            f"and only {free / 2**30:.1f} GiB is free"
        )


def free_memory() -> int:
    free = psutil.virtual_memory().available
    limit = limits.memory()
    if limit >= limits.physical_memory():
        return free
    seen = [process.info for process in psutil.process_iter(["uids", "memory_info"])]
    ours = [one["memory_info"] for one in seen if one["uids"] and one["uids"].real == os.getuid()]
    return max(0, min(free, limit - sum(held.rss - held.shared for held in ours if held)))
