"""The part of `Learner` that sends the policy's weights to the engines."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics, note
from clusterctl.trainer.model.weights import AdapterWeights, ModuleWeights, PolicyWeights
from clusterctl.trainer.sampling import Backend, SendableWeights, WeightForm, ray_transfer
from clusterctl.trainer.sampling.checksums import ChecksummedWeights
from clusterctl.trainer.sampling.patch_sender import EngineNode, PatchSender

FORMS: dict[WeightForm, Callable[[Any], SendableWeights]] = {
    "checkpoint": PolicyWeights,
    "module": ModuleWeights,
    "adapter": AdapterWeights,
}


class WeightSender:
    """Sends one rank's share of a weight sync, by the route that it was connected with."""

    job: TrainJob
    rank: int
    device: torch.device
    model: Any
    sender: Callable[[], None]

    def release(self) -> None:
        raise NotImplementedError

    def connect(
        self,
        backend: str,
        engines: list[Any],
        form: WeightForm = "checkpoint",
        sender_ranks: list[int] | None = None,
    ) -> int:
        """Prepares `send_weights` to send whole tensors, and returns their bytes.

        `backend` is the name of a `sampling.Backend` module. `sender_ranks[i]` is the rank that sends to
        engine `i`, by default 0.
        """
        sender_ranks = sender_ranks or [0] * len(engines)
        weights = self._weights_to_send(form, sends=self.rank in sender_ranks)
        module: Backend = importlib.import_module(backend)
        self.sender = module.sender(self.job.sampling, engines, weights, self.rank, sender_ranks)
        return sum(torch.Size(shape).numel() * dtype.itemsize for _, dtype, shape in weights.metadata())

    def connect_by_patches(self, nodes: list[EngineNode], form: WeightForm) -> bool:
        """Prepares `send_weights` to send what changed. If rank 0 returns False, all ranks must `connect`."""
        weights = self._weights_to_send(form, sends=self.rank == 0)
        if self.rank != 0:
            self.sender = partial(ray_transfer.gather_and_discard, weights)
            return True

        sender = PatchSender(nodes, weights, self.job.placement.timeout)
        works = sender.connect(self.device)
        if works:
            self.sender = sender
            note("weight transfer: patches")
        return works

    def _weights_to_send(self, form: WeightForm, sends: bool) -> SendableWeights:
        """Returns the policy's tensors in this form. On a rank that `sends`, reading them checksums them."""
        weights = FORMS[form](self.model)
        self.checksummed = ChecksummedWeights(weights) if sends else None
        return self.checksummed or weights

    def send_weights(self) -> dict[str, int | None]:
        """Takes part in one sync. Returns the checksums of the tensors that this rank has sent, if any."""
        self.sender()
        self.release()
        return self.checksummed.sent() if self.checksummed else {}

    def patch_metrics(self) -> Metrics:
        """Returns the metrics of the last sync, if this rank sends patches."""
        return self.sender.metrics() if isinstance(self.sender, PatchSender) else {}
