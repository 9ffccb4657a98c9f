"""Moves a model's frozen weights to host memory (parks them) while a sampling engine uses the GPU."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths

NAME = "frozen weights parked in host memory"
ALIGNMENT = 256  # bytes


def frozen_tensors(module: nn.Module) -> list[Tensor]:
    """Returns a module's frozen parameters (under ZeRO-3, this rank's shards) and its NF4 weight buffers."""
    frozen = [weight for weight in module.parameters() if not weight.requires_grad]
    shards = [getattr(weight, "ds_tensor", weight) for weight in frozen]
    quantized = [buffer for buffer in module.buffers() if buffer.dtype == torch.uint8]
    return shards + quantized


def unpark(model: nn.Module) -> None:
    """Moves a model's frozen weights back to the GPU, if they are in host memory.

    Call this before reading the weights outside a forward pass. A forward pass does it by itself.
    """
    parking = getattr(model, "parking", None)
    if parking:
        parking.unpark()


class Parking:
    """Moves one module's frozen weights between the GPU and host memory.

    The weights never change, so they are copied to the host once, and `park` only drops the GPU's copy. A
    parked tensor stays the same object with the same values, so tied weights and DeepSpeed's references stay
    valid. A forward pass of the module first moves the weights back.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module
        self.device = device
        self.tensors = frozen_tensors(module)
        self.on_host: list[Tensor] = []
        self.is_parked = False

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def prepare(self) -> bool:
        """Copies the frozen weights to host memory, and returns True if parking can be used.

        It cannot if the host has too little memory, or if the weights do not come back from there bit for
        bit.
        """
        if not self.tensors:
            return True
        available = psutil.virtual_memory().available
        if available < self.bytes:
            needed = f"{self.bytes / 2**30:.1f} GiB"
            left = f"{available / 2**30:.1f} GiB"
            return fast_paths.turn_off(NAME, f"they take {needed}, and the host has {left} left")

        def all_equal() -> list[Tensor]:
            return [torch.ones(len(self.tensors))]

        if not fast_paths.verify(NAME, self._round_trip, all_equal, fast_paths.EXACT):
            self.on_host = []
            return False

        # This must run before ZeRO-3's own hook, which gathers the first layers.
        self.module.register_forward_pre_hook(lambda *_: self.unpark(), prepend=True)
        for part in (self.module, *self.module.children()):
            part.parking = self
        return True

    def _round_trip(self) -> list[Tensor]:
        """Copies each weight to the host and back, and returns one tensor that says which are unchanged."""
        self.on_host = list(self._host_copies())
        pairs = zip(self.tensors, map(self._fetch, self.on_host), strict=True)
        return [torch.tensor([torch.equal(_bits(tensor), _bits(copy)) for tensor, copy in pairs])]

    def _host_copies(self) -> Iterator[Tensor]:
        """Yields a copy of each frozen weight, all within one host buffer that is pinned if possible."""
        sizes = (tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in self.tensors)
        *starts, end = itertools.accumulate(sizes, initial=0)
        buffer = torch.empty(end, dtype=torch.uint8)
        if self.device.type == "cuda" and _pin(buffer, self.device):
            weakref.finalize(self, _unpin, buffer).atexit = False
        for tensor, start in zip(self.tensors, starts, strict=True):
            place = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            yield place.copy_(tensor.detach())

    def _fetch(self, on_host: Tensor) -> Tensor:
        return on_host.to(self.device, non_blocking=True, copy=True)

    def park(self) -> None:
        """Frees the frozen weights' GPU memory, by pointing each tensor at its copy in host memory."""
        if self.on_host and not self.is_parked:
            for tensor, on_host in zip(self.tensors, self.on_host, strict=True):
                tensor.data = on_host
            self.is_parked = True

    def unpark(self) -> None:
        """Copies the frozen weights from host memory back to the GPU, if they are parked."""
        if self.is_parked:
            for tensor, on_host in zip(self.tensors, self.on_host, strict=True):
                tensor.data = self._fetch(on_host)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # ZeRO-3 gathers on a stream of its own
            self.is_parked = False


def _bits(tensor: Tensor) -> Tensor:
    """Views a tensor as flat bytes for an exact comparison, since a shard's padding may hold NaN."""
    return tensor.detach().reshape(-1).view(torch.uint8)


def _pin(buffer: Tensor, device: torch.device) -> bool:
    """Pins (page-locks) a host buffer for faster copies to the GPU, and returns True if that worked.

    torch's own pinned memory is not used, since its size is rounded up to a power of two. A failure only
    makes the copies slower.
    """
    code = int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    if not code:
        return True
    with contextlib.suppress(RuntimeError):  # the next kernel reports that failure, and so clears it
        torch.ones(1, device=device)
    return fast_paths.turn_off("pinned memory for parked weights", f"CUDA refuses it with error {code}")


def _unpin(buffer: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
