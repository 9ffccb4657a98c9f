"""Checksums of tensors, by which the driver sees that each engine took in what the learners sent."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from clusterctl.trainer.sampling import SendableWeights
from clusterctl.trainer.tensor_stream import Metadata

PIECE = 1 << 22  # numbers that are widened at once


def _checksum(tensor: Tensor) -> Tensor:
    """Sums the bit patterns of a tensor's numbers in fp32, which is exact and the same on any device."""
    pieces = tensor.detach().reshape(-1).split(PIECE)
    return torch.stack([piece.float().view(torch.int32).sum() for piece in pieces]).sum()


def of(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    return {name: int(_checksum(tensor)) for name, tensor in tensors}


class Checksums:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def passing(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yields the same tensors, and sums each as it passes, with no wait for the GPU."""
        for name, tensor in tensors:
            self.sums[name] = _checksum(tensor)
            yield name, tensor

    def take(self) -> dict[str, int]:
        """Returns the checksums of all tensors that have passed since the last call."""
        sums = self.sums
        self.sums = {}
        if any(total.is_cuda for total in sums.values()):
            torch.cuda.synchronize()  # vLLM's transfers use streams of their own
        return {name: int(total) for name, total in sums.items()}


class ChecksummedWeights:
    """`SendableWeights` whose checksums are taken while a sender reads them."""

    def __init__(self, weights: SendableWeights) -> None:
        self.weights = weights
        self.checksums = Checksums()

    def metadata(self) -> Metadata:
        return self.weights.metadata()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.checksums.passing(self.weights)

    def sent(self) -> dict[str, int | None]:
        """Returns each tensor's checksum, or None if the sender never read it."""
        sums = self.checksums.take()
        return {name: sums.get(name) for name, _, _ in self.metadata()}
