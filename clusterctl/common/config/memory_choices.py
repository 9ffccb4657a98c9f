"""The rules that choose the size of a training pass, the ways to save memory, and vLLM's share of a GPU.

They fill in the keys that a job leaves out. `plan` applies them to estimates, and a run to measurements.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clusterctl.common.config.training import Train

GIB = 1 << 30
CHUNK_LOGITS = 1 << 28  # that a learner's GPU holds at once
BYTES_PER_LOGIT = 3 * 4  # the logit, its log-prob and its gradient
USABLE = 0.75  # of the room for activations; fragmentation takes some
LEAST_TOKENS = 1024  # of a pass
MOST_TOKENS = 32768  # a larger pass is no faster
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
    """The size of a training pass, and the savings with which it fits."""

    tokens: int | None  # None where the job counts a pass in sequences
    savings: Savings

    @property
    def settings(self) -> dict[str, int]:
        """The choice as keys of [train]."""
        size = {"micro_tokens": self.tokens} if self.tokens else {}
        return size | self.savings._asdict()

    def __str__(self) -> str:
        shown = []
        for key, value in self.settings.items():
            if value or key == "gradient_checkpointing":
                shown.append(f"train.{key} = {str(value).lower()}")
        return ", ".join(shown)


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
        """Returns the most bytes that a pass of so many tokens holds at once.

        The logits are freed before the backward pass recomputes any layer, so only the larger of the two
        counts.
        """
        tiled = self.of_mlps if savings.tile_mlp else 0
        kept = self.activations - tiled
        recomputed = tiled / TILES
        if savings.gradient_checkpointing:
            inputs_on_gpu = 1 if savings.offload_activations else self.layers
            recomputed += kept
            kept = self.state * (inputs_on_gpu + 1)

        logits = BYTES_PER_LOGIT * min(CHUNK_LOGITS, tokens * self.vocabulary)
        recomputed_layer = 2 * tokens * recomputed / self.layers  # with its gradients
        return tokens * kept + max(logits, recomputed_layer)


def is_left_open(train: Train) -> bool:
    """Whether the job leaves anything about a pass to be chosen."""
    return len(_allowed_savings(train)) > 1 or not (train.micro_tokens or train.micro_batch)


def given_tokens(train: Train, length: int) -> int:
    """Returns the size of a pass in tokens as the job gives it, or 0 if the job leaves it out."""
    if train.micro_batch and not train.micro_tokens:
        return train.micro_batch * length
    return train.micro_tokens or 0


def given_savings(train: Train) -> Savings:
    """Returns the savings that the job itself turns on."""
    return _allowed_savings(train)[0]


def _allowed_savings(train: Train) -> list[Savings]:
    """Returns the combinations of savings that the job's keys allow.

    The cheapest comes first, and each adds one saving to the one before it.
    """
    given = {key: getattr(train, key) for key in Savings._fields if getattr(train, key) is not None}
    if train.offload_activations:
        given["gradient_checkpointing"] = True
    if train.gradient_checkpointing is False:
        given["offload_activations"] = False

    allowed = []
    for count in range(len(Savings._fields) + 1):
        turned_on = dict.fromkeys(Savings._fields[:count], True)
        savings = Savings(**(turned_on | given))
        if savings not in allowed:
            allowed.append(savings)
    return allowed


def choose_pass(train: Train, length: int, ranks: Sequence[PassMemory], backoff: int = 0) -> PassChoice:
    """Chooses the cheapest savings with which the longest sequence fits, and then the largest pass.

    `backoff` is how often the run has been out of memory. Each time halves the room that is counted on,
    and each time after the first also rules out the cheapest savings.
    """
    caution = 0.5**backoff
    given = given_tokens(train, length)

    def fits(tokens: int, savings: Savings) -> bool:
        return all(rank.peak(tokens / (USABLE * caution), savings) <= rank.room for rank in ranks)

    def is_enough(savings: Savings) -> bool:
        least = LEAST_TOKENS if savings.gradient_checkpointing else EFFICIENT_TOKENS
        return fits(max(given or least, length), savings)

    possible = _possible_savings(train, ranks)
    candidates = possible[max(0, backoff - 1) :]
    savings = next(filter(is_enough, candidates), possible[-1])
    if given:
        return PassChoice(train.micro_tokens, savings)

    largest = LEAST_TOKENS
    for tokens in range(LEAST_TOKENS, int(caution * MOST_TOKENS) + 1, LEAST_TOKENS):
        if not fits(tokens, savings):
            break
        largest = tokens
    return PassChoice(largest, savings)


def _possible_savings(train: Train, ranks: Sequence[PassMemory]) -> list[Savings]:
    """Returns the allowed savings, without those that the model cannot use and the job does not ask for."""
    lacking = {}
    if not all(rank.can_recompute for rank in ranks) and not given_savings(train).gradient_checkpointing:
        lacking["gradient_checkpointing"] = False
    if not all(rank.of_mlps for rank in ranks) and not train.tile_mlp:
        lacking["tile_mlp"] = False
    return _allowed_savings(train.model_copy(update=lacking))


def engine_share(free: float, total: float, backoff: int = 0) -> float:
    """Returns vLLM's `gpu_memory_utilization` for a GPU with `free` of its `total` bytes free."""
    spare = max(LEAST_SPARE, SPARE_SHARE * free) * (1 + backoff / 2)
    percent = math.floor(100 * (free - spare) / total)
    return max(1, percent) / 100


@dataclass(frozen=True)
class SharedGpu:
    """A GPU on which a learner and an engine take turns, in bytes."""

    total: float
    free: float  # while the learner holds all its weights, and the engine only its CUDA context
    frozen: float  # the learner's weights that never change
    engine_weights: float

    def needs_parking(self, utilization: float | None) -> bool:
        """Whether the frozen weights should wait in host memory while the engine is awake.

        If the job sets the engine's share, they do when that share needs their room. Otherwise they do
        when their room would at least double the engine's KV cache.
        """
        if not self.frozen:
            return False
        if utilization:
            return utilization * self.total + LEAST_SPARE > self.free
        cache = engine_share(self.free, self.total) * self.total - self.engine_weights - ENGINE_WORKING
        return cache < self.frozen
