"""The rules that fill in a job's memory keys. `plan` gives them its estimates, and a run what it measures."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clusterctl.common.config.training import Train

GIB = 1 << 30
CHUNK_LOGITS = 1 << 28  # that a learner's GPU holds at once
BYTES_PER_LOGIT = 3 * 4  # the logit, its log-prob and its gradient
USABLE = 0.75  # of the room for activations; fragmentation takes some
LEAST_TOKENS, MOST_TOKENS = 1024, 32768  # beyond the second, a larger pass is no faster
EFFICIENT_TOKENS = 4096  # smaller passes lose more time than recomputation costs
TILES = 8  # of an MLP, in every pass, so that the ranks of ZeRO-3 gather its weights equally often
CONTEXT = GIB  # CUDA and NCCL, in each process
# An engine leaves this free for its CUDA graphs, and for what the learner keeps after its first real step.
LEAST_SPARE = 2 * GIB
SPARE_SHARE = 0.1
ENGINE_WORKING = GIB  # of an engine's share, beside its weights and its KV cache


class Savings(NamedTuple):
    """The ways to hold fewer activations. Each costs time."""

    gradient_checkpointing: bool = False
    offload_activations: bool = False
    tile_mlp: bool = False


class PassChoice(NamedTuple):
    tokens: int | None  # None where the job counts a pass in sequences
    savings: Savings

    @property
    def settings(self) -> dict[str, int]:
        """The keys of [train] that say the same."""
        return ({"micro_tokens": self.tokens} if self.tokens else {}) | self.savings._asdict()

    def __str__(self) -> str:
        shown = (item for item in self.settings.items() if item[1] or item[0] == "gradient_checkpointing")
        return ", ".join(f"train.{key} = {str(value).lower()}" for key, value in shown)


@dataclass(frozen=True)
class PassMemory:
    """One rank's GPU memory for a training pass, in bytes. All but `room` are for each token."""

    room: float  # for activations
    layers: int
    activations: float  # that all layers keep for the backward pass
    of_mlps: float  # the part of those in MLPs that can be tiled
    state: float  # the input of one layer
    vocabulary: int
    can_recompute: bool = True

    def peak(self, tokens: float, savings: Savings) -> float:
        """The logits are gone before the backward pass computes any layer again."""
        tiled = self.of_mlps if savings.tile_mlp else 0
        kept = self.activations - tiled
        recomputed = tiled / TILES
        if savings.gradient_checkpointing:
            inputs = 1 if savings.offload_activations else self.layers
            kept, recomputed = self.state * (inputs + 1), kept + recomputed
        logits = BYTES_PER_LOGIT * min(CHUNK_LOGITS, tokens * self.vocabulary)
        return tokens * kept + max(logits, 2 * tokens * recomputed / self.layers)  # with their gradients


def is_left_open(train: Train) -> bool:
    """Whether the job leaves anything about a pass to be chosen."""
    return len(_allowed_savings(train)) > 1 or not (train.micro_tokens or train.micro_batch)


def given_tokens(train: Train, length: int) -> int:
    """The size of a pass, or 0 if the job leaves it out."""
    return train.micro_tokens or (train.micro_batch or 0) * length


def given_savings(train: Train) -> Savings:
    """Those that the job itself turns on."""
    return _allowed_savings(train)[0]


def _allowed_savings(train: Train) -> list[Savings]:
    """The cheapest comes first, and each adds one saving to those before it."""
    given = {key: on for key in Savings._fields if (on := getattr(train, key)) is not None}
    if train.offload_activations:
        given["gradient_checkpointing"] = True
    if train.gradient_checkpointing is False:
        given["offload_activations"] = False
    ladder = (Savings(*[True] * count)._replace(**given) for count in range(len(Savings._fields) + 1))
    return list(dict.fromkeys(ladder))


def choose_pass(train: Train, length: int, ranks: Sequence[PassMemory], backoff: int = 0) -> PassChoice:
    """Takes the cheapest savings with which the longest sequence fits, then the largest pass."""
    caution, given = 0.5**backoff, given_tokens(train, length)

    def fits(tokens: int, savings: Savings) -> bool:
        return all(rank.peak(tokens / (USABLE * caution), savings) <= rank.room for rank in ranks)

    def is_enough(savings: Savings) -> bool:
        least = LEAST_TOKENS if savings.gradient_checkpointing else EFFICIENT_TOKENS
        return fits(max(given or least, length), savings)

    ladder = _possible_savings(train, ranks)
    savings = next(filter(is_enough, ladder[max(0, backoff - 1) :]), ladder[-1])
    if given:
        return PassChoice(train.micro_tokens, savings)
    sizes = range(LEAST_TOKENS, int(caution * MOST_TOKENS) + 1, LEAST_TOKENS)
    fitting = itertools.takewhile(lambda tokens: fits(tokens, savings), sizes)
    return PassChoice(max(fitting, default=LEAST_TOKENS), savings)


def _possible_savings(train: Train, ranks: Sequence[PassMemory]) -> list[Savings]:
    lacking = {}
    if not all(rank.can_recompute for rank in ranks) and not given_savings(train).gradient_checkpointing:
        lacking["gradient_checkpointing"] = False
    if not all(rank.of_mlps for rank in ranks) and not train.tile_mlp:
        lacking["tile_mlp"] = False
    return _allowed_savings(train.model_copy(update=lacking))


def engine_share(free: float, total: float, backoff: int = 0) -> float:
    """Returns vLLM's `gpu_memory_utilization`."""
    spare = max(LEAST_SPARE, SPARE_SHARE * free) * (1 + backoff / 2)
    return max(1, math.floor(100 * (free - spare) / total)) / 100


@dataclass(frozen=True)
class SharedGpu:
    """A GPU on which a learner and an engine take turns, in bytes."""

    total: float
    free: float  # while the learner holds all its weights, and the engine only its CUDA context
    frozen: float  # the learner's weights that never change
    engine_weights: float

    def needs_parking(self, utilization: float | None) -> bool:
        """Whether the frozen weights should wait in host memory while the engine is awake.

        They do if the job's own share for the engine needs their room, or else if that doubles its KV cache.
        """
        if not self.frozen:
            return False
        if utilization:
            return utilization * self.total + LEAST_SPARE > self.free
        cache = engine_share(self.free, self.total) * self.total - self.engine_weights - ENGINE_WORKING
        return cache < self.frozen
