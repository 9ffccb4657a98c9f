"""A copy of the policy's weights in host memory, which all processes of one node can map.

The copy is cut into numbered pieces of at most `PIECE_BYTES`, which are compared and patched one by one.
"""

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

from clusterctl.node.host import limits
from clusterctl.trainer.sampling import patches
from clusterctl.trainer.tensor_stream import Metadata

PIECE_BYTES = 2 << 20  # how much of a tensor one thread compares, patches or hashes at a time
ALIGNMENT = 64
THREADS = 8
SPARE = 0.2  # the share of a node's memory that a large copy must leave free; Ray kills processes at 0.05
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Item = TypeVar("Item")
Result = TypeVar("Result")


class CopyAddress(NamedTuple):
    """What another process on the same node needs in order to map a shared-memory copy of the weights."""

    path: str
    name: str
    metadata: Metadata


class HostCopy:
    """A copy of the policy's weights in shared host memory, seen both as tensors and as numbered pieces.

    The memory is an anonymous file (memfd), and not a file in /dev/shm. So the size of /dev/shm is no limit,
    and a killed process leaks nothing.
    """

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
        """Allocates a zero-filled copy for the listed tensors. Raises OSError if the node cannot hold it."""
        size = sum(_aligned(math.prod(shape) * dtype.itemsize) for _, dtype, shape in metadata)
        _check_room(size)

        name = f"weights-{uuid.uuid4().hex}"
        libc = ctypes.CDLL(None, use_errno=True)  # not every build of Python has `os.memfd_create`
        close_on_exec = 1  # MFD_CLOEXEC
        descriptor = libc.memfd_create(name.encode(), close_on_exec)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "the kernel refused to create shared memory (memfd_create)")

        os.ftruncate(descriptor, max(size, ALIGNMENT))
        return cls(descriptor, CopyAddress(f"/proc/{os.getpid()}/fd/{descriptor}", name, metadata))

    @classmethod
    def open(cls, address: CopyAddress) -> Self:
        """Maps the copy of the weights that another process created.

        Raises OSError if that process is not visible in /proc, as from another container.
        """
        if address.name not in os.readlink(address.path):  # noqa: PTH115
            raise OSError(f"{address.path} is not the shared copy of the weights")
        return cls(os.open(address.path, os.O_RDWR), address)

    def numbered_pieces(self, name: str, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Cuts a tensor into the same pieces as the stored tensor `name`, and yields (number, piece)."""
        own = self.tensors[name]
        assert (tensor.dtype, tensor.shape) == (own.dtype, own.shape), name
        return enumerate(_split(tensor), self.first_piece[name])

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copies in each given tensor whose name and shape match a stored tensor, and ignores the others."""
        for name, tensor in tensors:
            if name in self.tensors and self.tensors[name].shape == tensor.shape:
                self.tensors[name].copy_(tensor)

    def digests(self) -> list[int]:
        """Returns a hash of each piece of the copy, in the order of the pieces' numbers."""
        return in_threads(patches.digest, self.pieces)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Applies `function` to each item in a pool of threads, and returns the results in order.

    Threads help here because NumPy, zstd and xxHash all release the GIL.
    """
    threads = min(THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views a tensor's bits as flat integers, and cuts them into pieces of at most `PIECE_BYTES`."""
    integers = tensor.detach().contiguous().view(-1).view(INTEGERS[tensor.itemsize])
    return integers.split(PIECE_BYTES // tensor.itemsize) if len(integers) else ()


def _aligned(size: int) -> int:
    """Rounds a size in bytes up to a multiple of `ALIGNMENT`."""
    return size + -size % ALIGNMENT


def _check_room(size: int) -> None:
    """Raises OSError unless the node has `size` bytes of host memory free, plus a safety margin."""
    free = free_memory()
    limit = limits.memory()
    margin = min(size, SPARE * limit)
    if size + margin > free:
        raise OSError(
            f"a copy of the weights takes {size / 2**30:.1f} GiB of host memory, "
            f"and only {free / 2**30:.1f} GiB is free"
        )


def free_memory() -> int:
    """Returns how many bytes of host memory this user's processes can still allocate.

    Under a memory limit, as in a container, that is at most the limit less what those processes hold.
    """
    free = psutil.virtual_memory().available
    limit = limits.memory()
    if limit >= limits.physical_memory():
        return free

    held = 0
    for process in psutil.process_iter(["uids", "memory_info"]):
        uids = process.info["uids"]
        memory = process.info["memory_info"]
        if uids and uids.real == os.getuid() and memory:
            held += memory.rss - memory.shared
    return max(0, min(free, limit - held))
