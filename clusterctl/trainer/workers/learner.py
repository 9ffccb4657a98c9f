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

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.trainer.model import (
    allocator,
    attention,
    cpu,
    forward_pass,
    loading,
    lora,
    networks,
    quantization,
    zero,
)
from clusterctl.trainer.model.kernels import linear_attention
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import PolicyWeights
from clusterctl.trainer.sampling import (
    Method,
    P,
    PollResult,
    R,
    Request,
    Response,
)
from clusterctl.trainer.sampling.decoding import Decoder
from clusterctl.trainer.sampling.stop_strings import stop_strings_of
from clusterctl.trainer.workers import rendezvous
from clusterctl.trainer.workers.learner_files import LearnerFiles
from clusterctl.trainer.workers.learner_memory import LearnerMemory
from clusterctl.trainer.workers.process import check_cancelled
from clusterctl.trainer.workers.weight_sender import WeightSender

POLICY, REFERENCE, CRITIC = "policy", "reference", "critic"  # the roles


class TokenLoss(NamedTuple):
    """An objective's result for one micro-batch. Each tensor has a number for each sampled token."""

    loss: Tensor
    output: Tensor  # the model's log-probs or values
    metrics: dict[str, Tensor]


LossFunction = Callable[[str, nn.Module, Pack], TokenLoss]  # of a role, its model and a micro-batch


@dataclass(frozen=True)
class UpdateResult:
    """One rank's results of one optimizer step."""

    sums: dict[str, float]  # of metrics, over its response tokens
    grad_norm: float  # of all ranks together
    outputs: list[Tensor]  # for each pack, the log-probs or values before the step


def _counted(method: Method[Any, P, R]) -> Method[Any, P, R]:
    """Adds a method's time to `Learner.busy`."""

    @functools.wraps(method)
    def timed(learner: Any, /, *args: P.args, **named: P.kwargs) -> R:
        start = time.perf_counter()
        result = method(learner, *args, **named)
        learner.busy += time.perf_counter() - start
        return result

    return timed


class Learner(LearnerMemory, WeightSender, LearnerFiles):
    def __init__(self, job: PpoJob, rank: int, ranks: int, loss: LossFunction) -> None:
        self.job = job
        self.rank = rank
        self.ranks = ranks
        self.loss = loss
        self.device = torch.device(job.placement.device or "cpu")
        self.trained: dict[str, zero.ZeroModel] = {}
        self.store: dist.Store | None = None
        if self.device.type == "cpu":
            cpu.tune()
        attention.avoid_cudnn()
        self.busy = 0.0  # seconds in passes so far
        self.sampler: Decoder | None = None
        loading.folder_of(job.model.path)  # a download ends before any rank waits for another
        self.stop_strings = stop_strings_of(job)

    def listen(self, ip: str) -> int:
        """Opens the rendezvous store, on rank 0 alone. Returns its port, for `load`."""
        store = self.store = rendezvous.listen(ip, self.job.placement.timeout)
        return store.port

    def load(self, ip: str, port: int, roles: list[str]) -> None:
        """Joins the other ranks in a process group, and builds the models."""
        timeout = self.job.placement.timeout
        store = self.store or rendezvous.connect(ip, port, timeout)
        zero.join(store, self.rank, self.ranks, self.device, timeout)
        allocator.use_expandable_segments(self.device)
        self.build(roles)

    def build(self, roles: list[str]) -> None:
        """Builds the models of these roles. The process group must exist."""
        train = self.job.train
        probe = Pack.of([([0], [0, 0])]).to(self.device)

        source, dtype, length = self.job.model.path, getattr(torch, self.dtype()), self.job.length
        # The choice is cached here, outside `zero.splitting`, so that ZeRO-3 does not split its replica.
        forward_pass.choose(source, dtype, self.device, length)

        quantized = self.job.model.quantization is not None

        def load() -> Any:
            with zero.splitting(train, dtype):
                return networks.load(source, dtype, self.device, length=length, quantized=quantized)

        if POLICY in roles:
            self.model = networks.make_trainable(load(), train)
            self.weights = PolicyWeights(self.model)
            policy = self.trained[POLICY] = zero.ZeroModel(networks.Policy(self.model), train)
            policy.prime(policy.engine(probe, 1.0))
        if REFERENCE in roles and not train.lora_rank:  # with LoRA, the policy's base model is the reference
            self.reference = zero.frozen(networks.Policy(load()), train)
        if CRITIC in roles:
            critic = zero.ZeroModel(networks.Critic(networks.make_trainable(load(), train)), train)
            critic.prime(critic.engine(probe))
            self.trained[CRITIC] = critic

    def describe(self) -> tuple[forward_pass.ForwardPass, list[str]]:
        """Returns how the policy's forward pass runs, and notes on that for the user."""
        way = self.model.forward_pass
        kernels = " and ".join(sorted(attention.PackedAttention.kernels))
        notes = [f"forward pass: {way}" + f", with {kernels}" * way.packed]
        notes += linear_attention.describe(self.model)
        if loading.has_tower(self.model.config):
            notes.append("only the model's text half is trained; the rest is saved unchanged")
        train = self.job.train
        if train.lora_rank and not train._lora_on_experts and lora.has_fused_experts(self.model):
            notes.append("LoRA leaves the routed experts and their routers unchanged")
        return way, notes

    def adapter_config(self) -> Any:
        return self.model.peft_config[lora.ADAPTER]

    def base_checksums(self) -> dict[str, int]:
        return quantization.checksums(self.model)

    def poll(self, added: dict[int, Request], rounds: int | None, stop_tokens: list[int]) -> PollResult:
        with self._cancellable():
            return self._sampler(stop_tokens).poll(added, rounds)

    @contextmanager
    def _cancellable(self) -> Iterator[None]:
        """Ends a cancelled call at the model's next pass, also within transformers' own `generate`."""
        with self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: check_cancelled()):
            yield

    def abort(self) -> dict[int, Response]:
        return self.sampler.abort() if self.sampler else {}

    def _sampler(self, stop_tokens: list[int]) -> Decoder:
        self.sampler = self.sampler or Decoder(self.model, self.job.rollout, stop_tokens, self.stop_strings)
        self.sampler.stop_tokens = stop_tokens
        return self.sampler

    def logprobs(self, packs: list[Pack]) -> list[Tensor]:
        return self._logprobs(self.trained[POLICY].engine, packs)

    def reference_logprobs(self, packs: list[Pack]) -> list[Tensor]:
        if not self.job.train.lora_rank:
            return self._logprobs(self.reference, packs)
        with lora.disabled(self.model):
            return self.logprobs(packs)

    @_counted
    @torch.no_grad()
    def _logprobs(self, policy: Any, packs: list[Pack]) -> list[Tensor]:
        outputs = [policy(pack.to(self.device), self.job.rollout.temperature)[0] for pack in packs]
        return [output.cpu() for output in outputs]  # the host waits only after the last pass

    @_counted
    @torch.no_grad()
    def values(self, packs: list[Pack]) -> list[Tensor]:
        outputs = [self.trained[CRITIC].engine(pack.to(self.device)) for pack in packs]
        return [output.cpu() for output in outputs]

    @_counted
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
        norm = trained.step(rate)
        if not (0 <= norm < math.inf and all(map(math.isfinite, sums.values()))):
            key = "train.lr" if role == POLICY else "train.critic_lr"
            raise Error(f"the {role}'s loss or gradient is not finite; lower {key}, then resume or restart")
        totals = {name: float(total) for name, total in sums.items()}
        return UpdateResult(totals, norm, [output.cpu() for output in outputs])

    def usage(self) -> tuple[int, float]:
        """Returns the peak memory, and the seconds in passes since the last call."""
        busy = self.busy
        self.busy = 0.0
        return self.peak_memory(), busy
