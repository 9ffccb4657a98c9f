"""Checksums of weight tensors, with which the driver verifies that each engine loaded what was sent."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from clusterctl.trainer.sampling import SendableWeights
from clusterctl.trainer.tensor_stream import Metadata

PIECE = 1 << 22  # how many elements are converted to fp32 at once


def _checksum(tensor: Tensor) -> Tensor:
    """Returns a tensor's checksum as a scalar tensor: the sum of its elements' fp32 bit patterns.

    A sum of integers is exact, so the result is the same on any device.
    """
    pieces = tensor.detach().reshape(-1).split(PIECE)
    return torch.stack([piece.float().view(torch.int32).sum() for piece in pieces]).sum()


def of(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    """Returns the checksum of each named tensor, by its name."""
    return {name: int(_checksum(tensor)) for name, tensor in tensors}


class Checksums:
    """Records the checksums of weight tensors while other code iterates over those tensors."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def record_each(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors unchanged, and records each one's checksum without waiting for the GPU."""
        for name, tensor in tensors:
            self.sums[name] = _checksum(tensor)
            yield name, tensor

    def take(self) -> dict[str, int]:
        """Returns the checksums recorded since the last call, by tensor name, and clears them."""
        sums = self.sums
        self.sums = {}
        if any(total.is_cuda for total in sums.values()):
            torch.cuda.synchronize()  # vLLM's transfers use streams of their own
        return {name: int(total) for name, total in sums.items()}


class ChecksummedWeights:
    """Wraps the policy's weights, and records each tensor's checksum while a sender reads the tensor."""

    def __init__(self, weights: SendableWeights) -> None:
        self.weights = weights
        self.checksums = Checksums()

    def metadata(self) -> Metadata:
        return self.weights.metadata()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.checksums.record_each(self.weights)

    def sent(self) -> dict[str, int | None]:
        """Returns each weight tensor's checksum by name, or None for one that the sender never read."""
        sums = self.checksums.take()
        return {name: sums.get(name) for name, _, _ in self.metadata()}
