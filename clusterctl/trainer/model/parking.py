"""Keeps a model's frozen weights in host memory while an engine has the GPU."""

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
    """Returns the parameters that are not trained, or ZeRO-3's shards of them, and quantized weights."""
    shards = [
        getattr(weight, "ds_tensor", weight) for weight in module.parameters() if not weight.requires_grad
    ]
    return shards + [buffer for buffer in module.buffers() if buffer.dtype == torch.uint8]


def unpark(model: nn.Module) -> None:
    """For whoever reads a model's weights outside a forward pass."""
    parking = getattr(model, "parking", None)
    if parking:
        parking.unpark()


class Parking:
    """The weights never change, so they are copied to the host once, and parking only drops the GPU's copy.

    A parked tensor stays the same object with the same values, so tied weights and DeepSpeed's references
    hold. A forward pass of the module unparks it first.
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
        """Copies the weights to the host. Returns whether they come back from there bit for bit."""
        if not self.tensors:
            return True
        available = psutil.virtual_memory().available
        if available < self.bytes:
            sizes = (
                f"they take {self.bytes / 2**30:.1f} GiB, and the host has {available / 2**30:.1f} GiB left"
            )
            return fast_paths.turn_off(NAME, sizes)
        if not fast_paths.verify(
            NAME, self._round_trip, lambda: [torch.ones(len(self.tensors))], fast_paths.EXACT
        ):
            self.on_host = []
            return False
        # Before ZeRO-3's own hook, which gathers the first layers.
        self.module.register_forward_pre_hook(lambda *_: self.unpark(), prepend=True)
        for part in (self.module, *self.module.children()):
            part.parking = self
        return True

    def _round_trip(self) -> list[Tensor]:
        self.on_host = list(self._host_copies())
        pairs = zip(self.tensors, map(self._fetch, self.on_host), strict=True)
        return [torch.tensor([torch.equal(_bits(tensor), _bits(copy)) for tensor, copy in pairs])]

    def _host_copies(self) -> Iterator[Tensor]:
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
        if self.on_host and not self.is_parked:
            for tensor, on_host in zip(self.tensors, self.on_host, strict=True):
                tensor.data = on_host
            self.is_parked = True

    def unpark(self) -> None:
        if self.is_parked:
            for tensor, on_host in zip(self.tensors, self.on_host, strict=True):
                tensor.data = self._fetch(on_host)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # ZeRO-3 gathers on a stream of its own
            self.is_parked = False


def _bits(tensor: Tensor) -> Tensor:
    """A shard's padding may hold NaN, which equals nothing."""
    return tensor.detach().reshape(-1).view(torch.uint8)


def _pin(buffer: Tensor, device: torch.device) -> bool:
    """torch's own pinned memory is rounded up to a power of two. Unpinned, copies are only slower."""
    code = int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    if not code:
        return True
    with contextlib.suppress(RuntimeError):  # the next kernel reports that failure, and so clears it
        torch.ones(1, device=device)
    return fast_paths.turn_off("pinned memory for parked weights", f"CUDA refuses it with error {code}")


def _unpin(buffer: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
