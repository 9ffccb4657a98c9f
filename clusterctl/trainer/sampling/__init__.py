"""The interface behind which responses are sampled, and by which new weights reach a sampler.

One weight sync is `begin_update` on every engine, the senders on every learner rank, then `end_update` on
every engine. The driver then compares each engine's `checksums` with those of what was sent.
On shared GPUs, engines `sleep` once they are built and after each round of sampling, and a sync always comes
between a `sleep` and the next `poll`. No request is in progress during a sync.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar

import torch
from torch import Tensor

from clusterctl.config.ppo import PpoJob
from clusterctl.runfolder.records import note
from clusterctl.trainer.tensor_stream import Metadata

WeightForm = Literal["checkpoint", "module", "adapter"]  # `model/weights.py` has a class for each

Actor = TypeVar("Actor")
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Actor, P], R]  # names a call to another process, so that mypy checks it


@dataclass(frozen=True)
class EngineSpec:
    job: PpoJob  # with its placement filled in; `hub.model_folder(job.model.path)` finds the model
    index: int  # among the job's engines
    dtype: str  # "bfloat16" or "float32", as the learners have it; with no learners, "auto"
    stop_tokens: list[int]  # any of them ends a response
    sleeps: bool  # it shares its GPUs with learners
    backoff: int = 0  # how often this run has run out of GPU memory

    def with_dtype(self) -> Self:
        """Resolves the dtype for this process's device. fp32 holds the weights of bf16 learners exactly."""
        dtype = dtype_of(self.job) if self.dtype == "auto" else self.dtype
        if dtype == "bfloat16" and lacks_bf16(self.job):
            note(f"sampler {self.index} computes in fp32, since its GPU has no bf16")
            dtype = "float32"
        return replace(self, dtype=dtype)


def lacks_bf16(job: PpoJob) -> bool:
    """Whether this process has a GPU without bf16."""
    has_gpu = job.placement.device == "cuda" and torch.cuda.is_available()
    return has_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)


def dtype_of(job: PpoJob) -> str:
    """Resolves `train.precision` for this process's device."""
    precision = job.train.precision
    if precision == "auto":
        precision = "bf16" if job.placement.device == "cuda" and not lacks_bf16(job) else "fp32"
    return {"bf16": "bfloat16", "fp32": "float32"}[precision]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int  # below 2**31; the same weights, prompt and seed give the same response
    sampled: list[int] = field(default_factory=list)  # the response so far, which this request continues
    limit: int | None = None  # of the response's tokens, where it is below `rollout.max_new_tokens`
    temperature: float | None = None  # if not the job's; 0 is greedy. Requests in progress must agree in it


@dataclass(frozen=True)
class Response:
    tokens: list[int]  # those after `Request.sampled`; the one that ends it is included
    logprobs: list[float]  # of each token, after the temperature; no top-k, top-p or penalty
    finished: bool  # by a stop token or a string of `rollout.stop`, and not by its length


@dataclass(frozen=True)
class PollResult:
    ended: dict[int, Response]  # by the keys of their requests
    rounds: int  # of decoding; a round gives each running request a token
    seconds: float
    tokens: int  # that it sampled
    prefilled: int  # tokens of context


class Sampler(Protocol):
    """A sampling engine: a plain class, which the trainer runs as a Ray actor.

    CUDA_VISIBLE_DEVICES holds exactly its `placement.tensor_parallel` GPUs, so it needs nothing from Ray.
    To get only the weights that changed, it is also a `patch_receiver.PatchReceiver`.
    """

    def __init__(self, spec: EngineSpec) -> None: ...

    def preload(self, spec: EngineSpec) -> None:
        """Imports its libraries, and takes no GPU memory. This may come before the constructor."""

    def capacity(self) -> int:
        """Returns how many requests it decodes at once."""

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        """Queues requests under new keys, and decodes for about so many rounds, the oldest first.

        With None, the caller needs no response before the last, so it decodes as far as suits it.
        """

    def abort(self) -> dict[int, Response]:
        """Ends all requests, and returns the tokens that each has so far."""

    def sleep(self) -> None:
        """Frees the GPU memory. The weights may be dropped."""

    def form(self) -> WeightForm:
        """Returns the form in which it takes weights."""

    def begin_update(self) -> None:
        """Makes room for the weights, if it is asleep."""

    def load_weights(self, bucket: bytes) -> None:
        """Takes in some whole tensors, as `safetensors.torch.save` packs them."""

    def end_update(self) -> None:
        """Wakes up fully, and drops whatever was computed with the old weights."""

    def checksums(self) -> list[dict[str, int]]:
        """Returns, for each of its workers, the checksums of the tensors from the last sync."""

    def base_checksums(self) -> list[dict[str, int]]:
        """Returns the same of the NF4 matrices, for each worker that has rounded them by itself."""


class SendableWeights(Protocol):
    """The policy's current weights, in one `WeightForm`. Tied weights come once."""

    def metadata(self) -> Metadata:
        """Returns each name, dtype and full shape, in the order of iteration. Involves no other rank."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yields whole tensors on the learner's device, gathered under ZeRO-3. They stay valid; read only.

        This is a collective: every rank must run it to the end.
        """


class Backend(Protocol):
    """What the module of a sampling back end exports. `workers.roles.BACKENDS` lists them."""

    __name__: str
    ENGINE: type[Sampler]

    def unusable(self, job: PpoJob) -> str | None:
        """Tells the user why it cannot run this job. The driver calls this, and may see no GPU."""

    def sender(
        self, job: PpoJob, engines: list[Any], weights: SendableWeights, rank: int, feeders: list[int]
    ) -> Callable[[], None]:
        """Returns the function that sends whole tensors to these actors. `plain.sender` works everywhere.

        `feeders` has, for each engine, the rank that is to send to it.
        All learner ranks call both at the same time, with torch.distributed up and the engines built.
        """
