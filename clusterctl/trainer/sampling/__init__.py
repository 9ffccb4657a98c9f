"""Defines the interface of a sampling engine: how it generates responses, and how it gets new weights.

A weight sync copies the policy's weights from the learners (the training processes) to the engines. It is
`begin_update` on every engine, then the sender on every learner rank, then `end_update` on every engine. The
driver then compares each engine's `checksums` with those of what was sent. No request is in progress during
a sync.

Engines that share GPUs with learners `sleep` once they are built and after each phase of sampling. A sync
always comes between a `sleep` and the next `poll`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar

import torch
from torch import Tensor

from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.tensor_stream import Metadata

WeightForm = Literal["checkpoint", "module", "adapter"]  # `model/weights.py` has a class for each

Actor = TypeVar("Actor")
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Actor, P], R]  # names a call to another process, so that mypy checks it


@dataclass(frozen=True)
class EngineSpec:
    """The settings from which one sampling engine is built."""

    job: SamplingJob  # with its placement filled in; `hub.model_folder(job.model.path)` finds the model
    index: int  # among the job's engines
    dtype: str  # "bfloat16" or "float32", as the learners have it; with no learners, "auto"
    stop_tokens: list[int]  # any of them ends a response
    sleeps: bool  # it shares its GPUs with learners
    backoff: int = 0  # how often this run has run out of GPU memory

    def with_dtype(self) -> Self:
        """Returns a copy of the spec whose dtype is one that this process's device supports.

        A GPU without bf16 gets fp32, which holds the weights of bf16 learners exactly.
        """
        dtype = dtype_of(self.job) if self.dtype == "auto" else self.dtype
        if dtype == "bfloat16" and lacks_bf16(self.job):
            note(f"sampler {self.index} computes in fp32, since its GPU has no bf16")
            dtype = "float32"
        return replace(self, dtype=dtype)


def lacks_bf16(job: TrainJob) -> bool:
    """Returns True if the job runs on GPUs and this process's GPU does not support bf16."""
    has_gpu = job.placement.device == "cuda" and torch.cuda.is_available()
    return has_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)


def dtype_of(job: TrainJob) -> str:
    """Returns the dtype, "bfloat16" or "float32", that `train.precision` means on this process's device."""
    precision = job.train.precision
    if precision == "auto":
        precision = "bf16" if job.placement.device == "cuda" and not lacks_bf16(job) else "fp32"
    return {"bf16": "bfloat16", "fp32": "float32"}[precision]


@dataclass(frozen=True)
class Request:
    """A request to a sampling engine for one response to a prompt of token ids."""

    prompt: list[int]
    seed: int  # below 2**31; the same weights, prompt and seed give the same response
    sampled: list[int] = field(default_factory=list)  # the response so far, which this request continues
    limit: int | None = None  # the most tokens of the response, if fewer than `rollout.max_new_tokens`
    # Overrides the job's temperature; 0 is greedy. All requests in progress must have the same one.
    temperature: float | None = None


@dataclass(frozen=True)
class Response:
    """The tokens that an engine sampled for one `Request`, with their log-probs."""

    tokens: list[int]  # those after `Request.sampled`; the one that ends it is included
    logprobs: list[float]  # of each token, after the temperature; no top-k, top-p or penalty
    finished: bool  # True if a stop token or a string of `rollout.stop` ended it, and not the length limit


@dataclass(frozen=True)
class PollResult:
    """The responses that ended during one call of `Sampler.poll`, and the work that the call did."""

    ended: dict[int, Response]  # by the keys of their requests
    rounds: int  # rounds of decoding; a round gives each running request one token
    seconds: float
    tokens: int  # how many tokens were sampled
    prefilled: int  # how many tokens of context were prefilled


class Sampler(Protocol):
    """A sampling engine, which generates responses. It is a plain class that the trainer runs as a Ray actor.

    CUDA_VISIBLE_DEVICES holds exactly the engine's `placement.tensor_parallel` GPUs, so the engine needs
    nothing from Ray. An engine is also a `patch_receiver.PatchReceiver`, so that a weight sync can send only
    the values that changed.
    """

    def __init__(self, spec: EngineSpec) -> None: ...

    def preload(self, spec: EngineSpec) -> None:
        """Imports the engine's libraries without using GPU memory.

        This may be called before the constructor has run.
        """

    def capacity(self) -> int:
        """Returns how many requests the engine can decode at once."""

    def poll(self, added: dict[int, Request], rounds: int | None) -> PollResult:
        """Queues the `added` requests, decodes for about `rounds` tokens each, and returns what has ended.

        The keys of `added` must be new. The oldest requests are decoded first. `rounds=None` means that the
        caller needs no response before the last one, so the engine chooses how long to decode.
        """

    def abort(self) -> dict[int, Response]:
        """Ends all requests in progress, and returns each one's partial response by the request's key."""

    def sleep(self) -> None:
        """Frees the engine's GPU memory for the learners. The engine may discard its weights."""

    def form(self) -> WeightForm:
        """Returns the form in which the engine takes new weights: "checkpoint", "module" or "adapter"."""

    def begin_update(self) -> None:
        """Starts a weight sync. A sleeping engine allocates GPU memory for its weights again."""

    def load_weights(self, bucket: bytes) -> None:
        """Loads a bucket of new weights: several whole tensors, serialized by `safetensors.torch.save`."""

    def end_update(self) -> None:
        """Ends a weight sync: wakes the engine fully, and drops caches computed with the old weights."""

    def checksums(self) -> list[dict[str, int]]:
        """Returns, for each of the engine's workers, the checksum of each weight tensor that it last got."""

    def base_checksums(self) -> list[dict[str, int]]:
        """Returns the checksums of the NF4 base matrices, for each worker that quantized them itself."""


class SendableWeights(Protocol):
    """The policy's current weights, as named tensors that a learner can send to the engines.

    They are in one `WeightForm`. A tensor that is tied to another appears only once.
    """

    def metadata(self) -> Metadata:
        """Returns each tensor's name, dtype and full shape, in the order of iteration.

        This does not communicate with other ranks.
        """

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each weight's name and its whole tensor, on the learner's device.

        Under ZeRO-3 the shards are gathered first, so this is a collective: every rank must iterate to the
        end. The tensors stay valid afterwards, and must not be changed.
        """


class Backend(Protocol):
    """The names that the module of a sampling back end (vLLM or transformers) must export.

    `workers.worker_groups.BACKENDS` lists these modules.
    """

    __name__: str
    ENGINE: type[Sampler]

    def why_unusable(self, job: SamplingJob) -> str | None:
        """Returns a message that says why this back end cannot run the job, or None if it can.

        The driver calls this, and the driver may have no GPU.
        """

    def sender(
        self,
        job: SamplingJob,
        engines: list[Any],
        weights: SendableWeights,
        rank: int,
        sender_ranks: list[int],
    ) -> Callable[[], None]:
        """Returns the function that a learner rank calls to send all its weights to the engines' actors.

        `sender_ranks[i]` is the rank that sends to engine `i`. All learner ranks call `sender` at the same
        time, and later the returned function too, once torch.distributed is up and the engines are built.
        `ray_transfer.sender` is an implementation that works everywhere.
        """
