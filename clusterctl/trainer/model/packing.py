"""Lays sequences end to end, without padding, in micro-batches of about equal work.

A sequence that begins like an earlier one of its pack leaves those tokens out, and attends to the other's.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

SHORTEST_PREFIX = 16  # tokens that are worth looking for

Schedule = list[list[list[int]]]  # for each rank, for each of its micro-batches, the rows in it


class Prefix(NamedTuple):
    """The first `length` tokens of an earlier sequence of the pack, which has no prefix itself."""

    sequence: int = 0
    length: int = 0


@dataclass(frozen=True)
class Layout:
    """Where each sequence's tokens and keys lie. It is made on the host, so that no pass waits for it."""

    prefixes: list[Prefix]  # what comes before each sequence's own tokens
    positions: Tensor
    bounds: Tensor  # of the sequences that have tokens of their own
    key_bounds: Tensor  # the same in `keys`
    keys: Tensor | None  # each such sequence's prefix and own tokens, as places; None if there is no prefix

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[Prefix] | None = None) -> Self:
        prefixes = prefixes or [Prefix()] * len(lengths)
        own = np.array(lengths)
        sources, shared = np.array(prefixes).T
        starts = own.cumsum() - own
        shared = shared * (own > 0)
        keys = None
        if shared.any():
            keys = _ranges(np.c_[starts[sources], starts].ravel(), np.c_[shared, own].ravel())
        bounds = (torch.from_numpy(np.r_[0, sizes[own > 0].cumsum()]).int() for sizes in (own, own + shared))
        return cls(prefixes, _ranges(shared, own), next(bounds), next(bounds), keys)

    def to(self, device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **_sent(tensors, device))


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    tokens: Tensor  # each prompt and its response, but for the last token, which predicts nothing
    lengths: list[int]  # of each sequence in `tokens`, which leaves out its prefix
    picks: Tensor  # for each response token, the place in `tokens` that predicts it
    targets: Tensor  # the response tokens
    columns: dict[str, Tensor] = field(default_factory=dict)  # the loss's inputs for each response token
    layout: Layout = None  # type: ignore[assignment]  # by default, no sequence has a prefix
    ends: list[int] | None = None  # of each response in `targets`

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout or Layout.of(self.lengths))

    @classmethod
    def at(
        cls,
        sequences: Sequence[tuple[ArrayLike, ArrayLike]],
        prefixes: list[Prefix] | None = None,
        /,
        **columns: Tensor,
    ) -> Self:
        """Packs sequences, each given as its tokens and the indices of the sampled ones.

        A prefix must end before the first sampled token.
        """
        prefixes = prefixes or [Prefix()] * len(sequences)
        inputs = []
        picks = []
        targets = []
        starts = [0]
        for sequence, (source, shared) in zip(sequences, prefixes, strict=True):
            tokens, places = (np.asarray(part, np.int64) for part in sequence)
            inputs.append(tokens[shared:-1])
            picks.append(places - 1 + np.where(places > shared, starts[-1] - shared, starts[source]))
            targets.append(tokens[places])
            starts.append(starts[-1] + len(inputs[-1]))
        lengths = [len(part) for part in inputs]
        joined = [torch.from_numpy(np.concatenate(parts)) for parts in (inputs, picks, targets)]
        ends = list(accumulate(map(len, targets)))
        return cls(joined[0], lengths, joined[1], joined[2], columns, Layout.of(lengths, prefixes), ends)

    @classmethod
    def of(cls, pairs: list[tuple[list[int], list[int]]], **columns: Tensor) -> Self:
        """Packs (prompt, response) pairs."""
        return cls.at([(p + r, range(len(p), len(p + r))) for p, r in pairs], **columns)

    def to(self, device: torch.device) -> Self:
        tensors = _sent({"tokens": self.tokens, "picks": self.picks, "targets": self.targets}, device)
        return replace(self, **tensors, columns=_sent(self.columns, device), layout=self.layout.to(device))

    @property
    def positions(self) -> Tensor:
        return self.layout.positions


def common_prefixes(sequences: Sequence[tuple[NDArray[np.int64], NDArray[np.int64]]]) -> list[Prefix]:
    """Finds what sequences begin with alike, such as a system prompt. They are given as to `Pack.at`."""
    prefixes = []
    sources = dict[bytes, int]()
    for index, (tokens, places) in enumerate(sequences):
        source = sources.setdefault(tokens[:SHORTEST_PREFIX].tobytes(), index)
        theirs = sequences[source][0][:-1]
        most = min(len(theirs), places[0]) if source != index else 0
        shared = int((tokens[:most] == theirs[:most]).cumprod().sum())
        prefixes.append(Prefix(source, shared) if shared >= SHORTEST_PREFIX else Prefix())
    return prefixes


def _ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Tensor:
    """Joins the ranges of these starts and sizes."""
    return torch.from_numpy(np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes))


def _sent(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """Only a copy from pinned memory lets the host go on while the GPU is still busy."""

    def send(tensor: Tensor) -> Tensor:
        pin = device.type == "cuda" and tensor.is_cpu
        return tensor.pin_memory().to(device, non_blocking=True) if pin else tensor.to(device)

    return {name: send(tensor) for name, tensor in tensors.items()}


def plan(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Divides rows (the keys of `lengths`) among data-parallel ranks. Their number must divide by `ranks`.

    All ranks get the same number of micro-batches, as ZeRO needs. Each holds `micro_batch` rows if that is
    given, and else at most `budget` tokens, or one row.
    """
    if micro_batch:
        bins = balance(lengths, len(lengths) // micro_batch, micro_batch)
    else:
        fewest = -(-sum(min(length, budget) for length in lengths.values()) // (ranks * budget))
        for rounds in range(fewest, len(lengths) // ranks + 1):
            bins = balance(lengths, ranks * rounds, len(lengths))
            if all(len(rows) == 1 or sum(lengths[row] for row in rows) <= budget for rows in bins):
                break
    return in_rounds(bins, lambda rows: sum(lengths[row] for row in rows), ranks)


def plan_padded(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Like `plan`, for rows padded to the longest in their micro-batch. It groups similar lengths."""
    bins: list[list[int]] = []
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        if bins and len(bins[-1]) < (micro_batch or budget // lengths[bins[-1][0]]):
            bins[-1].append(row)
        else:
            bins.append([row])
    while len(bins) % ranks:
        rows = max((rows for rows in bins if len(rows) > 1), key=lambda rows: len(rows) * lengths[rows[0]])
        at = bins.index(rows)
        half = len(rows) // 2
        bins[at : at + 1] = rows[:half], rows[half:]
    return [bins[rank::ranks] for rank in range(ranks)]


def in_rounds(bins: list[list[int]], cost: Callable[[list[int]], int], ranks: int) -> Schedule:
    """Ranks wait for each other after every micro-batch, so those that run together should be alike."""
    bins = sorted(bins, key=cost, reverse=True)
    return [bins[rank::ranks] for rank in range(ranks)]


def balance(lengths: dict[int, int], count: int, most_rows: int) -> list[list[int]]:
    """Puts each row, the longest first, into the lightest bin that has room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index = heapq.heappop(lightest)
        bins[index].append(row)
        if len(bins[index]) < most_rows:
            heapq.heappush(lightest, (tokens + lengths[row], index))
    return bins
