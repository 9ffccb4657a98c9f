"""One training rank. A plain class: the driver calls the same method on every rank at once."""

import importlib
import math
import resource
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.trainer import algorithms, cpu, models, rendezvous, stream, zero
from clusterctl.trainer.packing import Pack
from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.sampling import transformers as embedded
from clusterctl.trainer.weights import PolicyWeights

POLICY, CRITIC = "policy", "critic"
WEIGHTS = "weights"  # the policy without its optimizer


@dataclass(frozen=True)
class Update:
    """What one rank saw in one optimizer step."""

    sums: dict[str, float]  # of metrics, over its response tokens
    grad_norm: float  # of all ranks together
    outputs: list[Tensor]  # for each pack, the log-probs or values before the step


class Learner:
    def __init__(self, job: PpoJob, rank: int, ranks: int) -> None:
        self.job, self.rank, self.ranks = job, rank, ranks
        self.device = torch.device(job.placement.device or "cpu")
        self.trained: dict[str, zero.Trained] = {}
        self.store: dist.Store | None = None
        if self.device.type == "cpu":
            cpu.tune()
        models.folder_of(job.model.path)  # a download ends before any rank waits for another

    def dtype(self) -> str:
        precision = self.job.train.precision
        if precision == "auto":
            fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bf16" if fast else "fp32"
        return {"bf16": "bfloat16", "fp32": "float32"}[precision]

    def listen(self, ip: str) -> int:
        """On rank 0 alone. Returns the port for `load`."""
        store = self.store = rendezvous.listen(ip, self.job.placement.timeout)
        return store.port

    def load(self, ip: str, port: int, roles: list[str]) -> None:
        """Meet the other ranks and build the models."""
        timeout = self.job.placement.timeout
        store = self.store or rendezvous.connect(ip, port, timeout)
        zero.join(store, self.rank, self.ranks, self.device, timeout)
        self.build(roles)

    def build(self, roles: list[str]) -> None:
        """Build the models, in a process group that exists."""
        train = self.job.train
        probe = Pack.of([([0], [0, 0])]).to(self.device)

        def load(check: bool = False) -> Any:
            return models.load(self.job.model.path, getattr(torch, self.dtype()), self.device, check)

        if POLICY in roles:
            self.model = models.make_trainable(load(check=True), train)
            self.weights = PolicyWeights(self.model)
            policy = self.trained[POLICY] = zero.Trained(models.Policy(self.model), train)
            policy.prime(policy.engine(probe, 1.0))
            if self.job.algorithm.kl_coef and not train.lora_rank:
                self.reference = zero.frozen(models.Policy(load()), train)
        if CRITIC in roles:
            critic = zero.Trained(models.Critic(models.make_trainable(load(), train)), train)
            critic.prime(critic.engine(probe))
            self.trained[CRITIC] = critic

    def generate(self, requests: list[Request], temperature: float, stop_tokens: list[int]) -> list[Response]:
        return embedded.generate(self.model, requests, temperature, self.job.rollout, stop_tokens)

    def logprobs(self, packs: list[Pack]) -> list[Tensor]:
        return self._logprobs(self.trained[POLICY].engine, packs)

    def reference_logprobs(self, packs: list[Pack]) -> list[Tensor]:
        if not self.job.train.lora_rank:
            return self._logprobs(self.reference, packs)
        with models.without_lora(self.model):
            return self.logprobs(packs)

    @torch.no_grad()
    def _logprobs(self, policy: Any, packs: list[Pack]) -> list[Tensor]:
        return [policy(pack.to(self.device), self.job.rollout.temperature)[0].cpu() for pack in packs]

    @torch.no_grad()
    def values(self, packs: list[Pack]) -> list[Tensor]:
        return [self.trained[CRITIC].engine(pack.to(self.device)).cpu() for pack in packs]

    def update(self, packs: list[Pack], role: str, divisor: int, rate: float) -> Update:
        """One optimizer step on the sum of all ranks' token losses over `divisor`."""
        trained = self.trained[role]
        measure = self._policy_loss if role == POLICY else self._critic_loss
        sums: Counter[str] = Counter()
        outputs = []
        for pack in packs:
            output, loss, metrics = measure(pack.to(self.device))
            trained.backward(loss.sum() / divisor, last=pack is packs[-1])
            outputs.append(output.detach())
            sums.update({name: metric.detach().sum() for name, metric in metrics.items()})
        norm = trained.step(rate)
        if not (0 <= norm < math.inf and all(map(math.isfinite, sums.values()))):
            key = "train.lr" if role == POLICY else "train.critic_lr"
            raise Error(
                f"the {role}'s loss or gradient is not finite; lower {key}, and resume or start again"
            )
        return Update(
            {name: float(sum) for name, sum in sums.items()}, norm, [part.cpu() for part in outputs]
        )

    def _policy_loss(self, pack: Pack) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        algorithm, given = self.job.algorithm, pack.columns
        output = self.trained[POLICY].engine(pack, self.job.rollout.temperature, algorithm.entropy_coef > 0)
        logprobs = output[0]
        old = given.get("old", logprobs.detach())  # left out until the policy has changed
        loss, clipped = algorithms.policy_loss(
            logprobs, old, given["advantages"], algorithm.clip, algorithm.dual_clip
        )
        loss = loss * algorithms.mismatch_weights(old, given["sampled"], algorithm.mismatch_cap)
        metrics = {"loss": loss, "clipped": clipped, "ratio": (logprobs - old).exp()}
        if algorithm.kl_coef and algorithm.kl_place == "loss":
            loss = loss + algorithm.kl_coef * algorithms.kl(logprobs, given["reference"], algorithm.kl_kind)
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * output[1]
        return logprobs, loss, metrics

    def _critic_loss(self, pack: Pack) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        values = self.trained[CRITIC].engine(pack)
        loss, clipped = algorithms.value_loss(
            values, pack.columns["values"], pack.columns["returns"], self.job.algorithm.value_clip
        )
        return values, loss, {"loss": loss, "clipped": clipped}

    def connect(self, backend: str, engines: list[Any]) -> None:
        module = importlib.import_module(backend)
        self.sender: Callable[[], None] = module.sender(self.job, engines, self.weights, self.rank)

    def send_weights(self) -> None:
        self.sender()
        self.release()

    def release(self) -> None:
        """Hand back the GPU memory that is not in use, for an engine that shares the GPU."""
        for trained in self.trained.values():
            trained.release()
        torch.cuda.empty_cache()

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def begin_save(self, what: str) -> None:
        """`what` is a role, for all its state, or WEIGHTS."""
        self.release()
        self.chunks: Iterator[list[Tensor]] = (
            stream.encode(self.weights.metadata(), self.weights)
            if what == WEIGHTS
            else stream.encode(self.trained[what].metadata(), self.trained[what].state())
        )

    def next_chunk(self) -> Any:
        """Rank 0 returns the next bytes of the file, or None after the last."""
        pieces = next(self.chunks, None)
        if pieces is None or self.rank:
            return None
        return torch.cat([piece.cpu() for piece in pieces]).numpy()

    def begin_restore(self, role: str) -> None:
        self.release()
        self.decoder = stream.Decoder(self.trained[role].metadata())

    def restore_chunk(self, role: str, chunk: bytes) -> None:
        for key, tensor in self.decoder.feed(chunk):
            self.trained[role].restore(key, tensor)
