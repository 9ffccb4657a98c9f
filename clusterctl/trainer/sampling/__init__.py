"""The one interface behind which responses are sampled, and how new weights reach a sampler.

A back end is the module `clusterctl.trainer.sampling.<rollout.backend>`. It exports three names:

`unusable(job: PpoJob) -> str | None`
    Why it cannot run this job, in words for the user, or None. Called in the driver, which may see no GPU.
`Engine(spec: EngineSpec)`
    A plain class that is a `Sampler`. The trainer wraps it in a Ray actor whose CUDA_VISIBLE_DEVICES holds
    exactly its `placement.tensor_parallel` GPUs, all on one node, so it needs nothing more from Ray.
`sender(job: PpoJob, engines: list[ActorHandle], weights: Weights, rank: int) -> Callable[[], None]`
    Called once on every learner rank at the same time, with torch.distributed up and the engines built.
    So is the function that it returns, at every sync. `plain.sender` works everywhere.

One sync is `begin_update` on every engine, the senders on every rank, then `end_update` on every engine.
On shared GPUs, engines `sleep` once they are built and after each round of sampling, and a sync always comes
between a `sleep` and the next `generate`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from clusterctl.config.ppo import PpoJob

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EngineSpec:
    job: PpoJob  # with its placement filled in; `hub.model_folder(job.model.path)` finds the model
    index: int  # among the job's engines
    dtype: str  # "bfloat16" or "float32", as the learners have it
    stop_tokens: list[int]  # any of them ends a response
    sleeps: bool  # it shares its GPUs with learners


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int  # below 2**31; the same weights, prompt and seed give the same response


@dataclass(frozen=True)
class Response:
    tokens: list[int]  # at least one; the stop token is included
    logprobs: list[float]  # of each token, after the temperature; no top-k, top-p or penalty
    finished: bool  # by a stop token, and not by `rollout.max_new_tokens`


class Sampler(Protocol):
    def generate(self, requests: list[Request], temperature: float) -> list[Response]:
        """One response to each request, in order. Temperature 0 is greedy."""

    def sleep(self) -> None:
        """Give the GPU memory back. The weights may be dropped."""

    def begin_update(self) -> None:
        """Make room for the weights, if asleep."""

    def load_weights(self, bucket: bytes) -> None:
        """Take some whole tensors, under their Hugging Face names, as `safetensors.torch.save` packs them."""

    def end_update(self) -> None:
        """Wake up fully, and forget whatever was computed with the old weights."""


class Weights(Protocol):
    """The policy's current weights under their Hugging Face names. Tied weights come once."""

    def metadata(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        """Name, dtype and full shape, in the order of iteration. Involves no other rank."""

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors on the learner's device: ZeRO-3 gathered, LoRA merged. They stay valid; read only.

        This is a collective: every rank must run it to the end.
        """
