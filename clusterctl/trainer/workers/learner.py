"""One data-parallel rank, as a plain class. The driver calls the same method on every rank at once."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clusterctl.common.config.train_job import TrainJob
from clusterctl.errors import Error
from clusterctl.trainer.model import allocator, attention, cpu, loading, lora, zero
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.sampling import Method, P, PollResult, R, Request, Response
from clusterctl.trainer.sampling.decoding import Decoder
from clusterctl.trainer.sampling.stop_strings import stop_strings_of
from clusterctl.trainer.workers import rendezvous
from clusterctl.trainer.workers.learner_files import LearnerFiles
from clusterctl.trainer.workers.learner_memory import LearnerMemory
from clusterctl.trainer.workers.learner_models import run_network
from clusterctl.trainer.workers.process import check_cancelled
from clusterctl.trainer.workers.role_table import Head, role_named
from clusterctl.trainer.workers.weight_sender import WeightSender


class TokenLoss(NamedTuple):
    """An objective's result for one micro-batch. Each tensor has a number for each sampled token."""

    loss: Tensor
    output: Tensor  # the model's log-probs or values
    metrics: dict[str, Tensor]


LossFunction = Callable[[str, nn.Module, Pack], TokenLoss]  # takes a role, its model and a micro-batch


@dataclass(frozen=True)
class UpdateResult:
    """One rank's results of one optimizer step."""

    sums: dict[str, float]  # of metrics, over its response tokens
    grad_norm: float  # of all ranks together
    outputs: list[Tensor]  # for each pack, the log-probs or values before the step


def _counts_as_busy(method: Method[Any, P, R]) -> Method[Any, P, R]:
    """Wraps a method so that its time is added to `Learner.busy`."""

    @functools.wraps(method)
    def timed(learner: Any, /, *args: P.args, **named: P.kwargs) -> R:
        start = time.perf_counter()
        result = method(learner, *args, **named)
        learner.busy += time.perf_counter() - start
        return result

    return timed


class Learner(LearnerMemory, WeightSender, LearnerFiles):
    """One rank of the learners or of the critics. It runs forward passes and updates, and may sample.

    Its base classes load the models, manage GPU memory, send weights to engines, and save and restore.
    """

    def __init__(self, job: TrainJob, rank: int, ranks: int, loss: LossFunction) -> None:
        self.job = job
        self.rank = rank
        self.ranks = ranks
        self.loss = loss
        self.device = torch.device(job.placement.device or "cpu")
        self.trained = {}
        self.frozen = {}
        self.forward_passes = {}
        self.store: dist.Store | None = None
        self.busy = 0.0  # seconds in passes since the last call of `usage`
        self.sampler: Decoder | None = None

        if self.device.type == "cpu":
            cpu.tune()
        attention.avoid_cudnn()
        loading.folder_of(job.model.path)  # a download ends before any rank waits for another
        self.stop_strings = stop_strings_of(job.sampling) if job.kind.samples else None

    def listen(self, ip: str) -> int:
        """Opens the rendezvous store, on rank 0 alone. Returns its port, for `load`."""
        store = rendezvous.listen(ip, self.job.placement.timeout)
        self.store = store
        return store.port

    def load(self, ip: str, port: int, roles: list[str]) -> None:
        """Joins the other ranks in a process group, and builds the models."""
        timeout = self.job.placement.timeout
        store = self.store or rendezvous.connect(ip, port, timeout)
        zero.join(store, self.rank, self.ranks, self.device, timeout)
        allocator.use_expandable_segments(self.device)
        self.build(roles)

    def poll(self, added: dict[int, Request], rounds: int | None, stop_tokens: list[int]) -> PollResult:
        """Samples from this rank's own policy, as `Sampler.poll` does in an engine."""
        with self._cancellable():
            if self.sampler is None:
                self.sampler = Decoder(self.model, self.job.sampling.rollout, stop_tokens, self.stop_strings)
            self.sampler.stop_tokens = stop_tokens
            return self.sampler.poll(added, rounds)

    @contextmanager
    def _cancellable(self) -> Iterator[None]:
        """Ends a cancelled call at the model's next pass, also within transformers' own `generate`."""
        embeddings = self.model.get_input_embeddings()
        with embeddings.register_forward_pre_hook(lambda *_: check_cancelled()):
            yield

    def abort(self) -> dict[int, Response]:
        """Ends all requests that are being sampled, and returns their responses so far."""
        return self.sampler.abort() if self.sampler else {}

    def forward(self, packs: list[Pack], role: str) -> list[Tensor]:
        """Returns a role's output for each pack, without gradients: log-probs or scalars, by its head."""
        row = role_named(role)
        host = row.lora_host(self.job)
        if host is None:
            return self._forward(self.network_of(role), row.head, packs)

        network = self.network_of(host)
        with lora.disabled(network.module):
            return self._forward(network, row.head, packs)

    @_counts_as_busy
    @torch.no_grad()
    def _forward(self, network: Any, head: Head, packs: list[Pack]) -> list[Tensor]:
        temperature = self.job.sampling.rollout.temperature if self.job.kind.samples else 1.0
        outputs = [run_network(network, head, pack.to(self.device), temperature) for pack in packs]
        return [output.cpu() for output in outputs]  # the host waits for the GPU only after the last pass

    @_counts_as_busy
    def update(self, packs: list[Pack], role: str, divisor: int, rate: float) -> UpdateResult:
        """Takes one optimizer step on the sum of all ranks' token losses, divided by `divisor`."""
        trained = self.trained[role]
        sums: Counter[str] = Counter()
        outputs = []
        for pack in packs:
            loss, output, metrics = self.loss(role, trained.engine, pack.to(self.device))
            trained.backward(loss.sum() / divisor, last=pack is packs[-1])
            outputs.append(output.detach())
            sums.update({name: metric.detach().sum() for name, metric in metrics.items()})

        grad_norm = trained.step(rate)
        is_finite = 0 <= grad_norm < math.inf and all(map(math.isfinite, sums.values()))
        if not is_finite:
            key = role_named(role).learning_rate_key
            raise Error(f"the {role}'s loss or gradient is not finite; lower {key}, then resume or restart")

        totals = {name: float(total) for name, total in sums.items()}
        return UpdateResult(totals, grad_norm, [output.cpu() for output in outputs])

    def usage(self) -> tuple[int, float]:
        """Returns the peak memory, and the seconds in passes since the last call."""
        busy = self.busy
        self.busy = 0.0
        return self.peak_memory(), busy
