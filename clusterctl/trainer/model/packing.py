"""Packs sequences end to end, without padding, into micro-batches of about equal work.

If a sequence begins with the same tokens as an earlier one in its pack, those tokens are stored and computed
only once. The later sequence attends to them as its *prefix*.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

SHORTEST_PREFIX = 16  # a common start of fewer tokens is not worth sharing

Schedule = list[list[list[int]]]  # for each rank, for each of its micro-batches, the rows in it


class Prefix(NamedTuple):
    """Says that a packed sequence starts with the first `length` tokens of the earlier sequence `sequence`.

    That earlier sequence has no prefix itself. A length of 0 means that nothing is shared.
    """

    sequence: int = 0
    length: int = 0


@dataclass(frozen=True)
class Layout:
    """The index tensors that tell attention where each sequence of a pack begins, and which keys it sees.

    They are computed on the CPU, so that no forward pass has to wait for the GPU to get them.
    """

    prefixes: list[Prefix]  # what comes before each sequence's own tokens
    positions: Tensor  # [tokens]: each token's position in its sequence, counting the prefix
    bounds: Tensor  # [sequences + 1]: where each sequence starts; those with no own tokens are left out
    key_bounds: Tensor  # [sequences + 1]: where each of the same sequences starts in `keys`
    keys: Tensor | None  # the indexes of each one's prefix and own tokens; None if no sequence has a prefix

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[Prefix] | None = None) -> Self:
        """Computes the layout of sequences that have these prefixes, and `lengths` tokens of their own."""
        prefixes = prefixes or [Prefix()] * len(lengths)
        own = np.array(lengths)
        sources, shared = np.array(prefixes).T
        starts = own.cumsum() - own
        has_tokens = own > 0
        shared = np.where(has_tokens, shared, 0)

        keys = None
        if shared.any():
            # Each sequence has two ranges of keys: its prefix, and then its own tokens.
            range_starts = np.column_stack([starts[sources], starts]).ravel()
            range_sizes = np.column_stack([shared, own]).ravel()
            keys = _ranges(range_starts, range_sizes)

        positions = _ranges(shared, own)
        bounds = _bounds(own[has_tokens])
        key_bounds = _bounds((own + shared)[has_tokens])
        return cls(prefixes, positions, bounds, key_bounds, keys)

    def to(self, device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **_to_device(tensors, device))


@dataclass(frozen=True)
class Pack:
    """One micro-batch of sequences laid end to end, with the response tokens that the model must predict."""

    tokens: Tensor  # [tokens]: each prompt and its response, without the last token, which predicts nothing
    lengths: list[int]  # of each sequence in `tokens`, which leaves out its prefix
    logit_indexes: Tensor  # [response tokens]: the index in `tokens` of the token that predicts each one
    targets: Tensor  # [response tokens]: their ids
    columns: dict[str, Tensor] = field(default_factory=dict)  # the loss's inputs for each response token
    layout: Layout = None  # type: ignore[assignment]  # by default, no sequence has a prefix
    ends: list[int] | None = None  # the index in `targets` at which each response ends

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout or Layout.of(self.lengths))

    @classmethod
    def from_sequences(
        cls,
        sequences: Sequence[tuple[ArrayLike, ArrayLike]],
        prefixes: list[Prefix] | None = None,
        /,
        **columns: Tensor,
    ) -> Self:
        """Builds a pack from sequences, each given as its token ids and the indexes of its response tokens.

        A sequence's prefix must end before its first response token. Each of `columns` is [response tokens].
        """
        prefixes = prefixes or [Prefix()] * len(sequences)
        inputs = []
        logit_indexes = []
        targets = []
        starts = [0]
        for (token_ids, indexes), (source, shared) in zip(sequences, prefixes, strict=True):
            tokens = np.asarray(token_ids, np.int64)
            places = np.asarray(indexes, np.int64)
            inputs.append(tokens[shared:-1])
            # A token is predicted at the one before it, which is either its own or the end of the prefix.
            offsets = np.where(places > shared, starts[-1] - shared, starts[source])
            logit_indexes.append(places - 1 + offsets)
            targets.append(tokens[places])
            starts.append(starts[-1] + len(inputs[-1]))

        lengths = [len(part) for part in inputs]
        return cls(
            tokens=torch.from_numpy(np.concatenate(inputs)),
            lengths=lengths,
            logit_indexes=torch.from_numpy(np.concatenate(logit_indexes)),
            targets=torch.from_numpy(np.concatenate(targets)),
            columns=columns,
            layout=Layout.of(lengths, prefixes),
            ends=list(accumulate(map(len, targets))),
        )

    @classmethod
    def of(cls, pairs: list[tuple[list[int], list[int]]], **columns: Tensor) -> Self:
        """Builds a pack from (prompt, response) pairs of token ids, with no shared prefixes."""
        sequences = []
        for prompt, response in pairs:
            tokens = prompt + response
            sequences.append((tokens, range(len(prompt), len(tokens))))
        return cls.from_sequences(sequences, **columns)

    def to(self, device: torch.device) -> Self:
        tensors = _to_device(
            {"tokens": self.tokens, "logit_indexes": self.logit_indexes, "targets": self.targets}, device
        )
        return replace(
            self, **tensors, columns=_to_device(self.columns, device), layout=self.layout.to(device)
        )

    @property
    def positions(self) -> Tensor:
        return self.layout.positions


def common_prefixes(sequences: Sequence[tuple[NDArray[np.int64], NDArray[np.int64]]]) -> list[Prefix]:
    """Returns, for each sequence, the start that it shares with an earlier one, such as a system prompt.

    Each sequence is given as its token ids and the indexes of its response tokens.
    """
    prefixes = []
    first_with_start: dict[bytes, int] = {}
    for index, (tokens, places) in enumerate(sequences):
        source = first_with_start.setdefault(tokens[:SHORTEST_PREFIX].tobytes(), index)
        if source == index:
            prefixes.append(Prefix())
            continue

        source_tokens, _ = sequences[source]
        source_inputs = source_tokens[:-1]
        most = min(len(source_inputs), places[0])
        matches = tokens[:most] == source_inputs[:most]
        shared = int(matches.cumprod().sum())  # the number of matches before the first mismatch
        prefixes.append(Prefix(source, shared) if shared >= SHORTEST_PREFIX else Prefix())
    return prefixes


def _bounds(sizes: NDArray[np.int64]) -> Tensor:
    """Returns 0 followed by the running totals of `sizes`, as an int32 tensor."""
    return torch.from_numpy(np.r_[0, sizes.cumsum()]).int()


def _ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Tensor:
    """Returns `range(start, start + size)` for each start and size, concatenated into one tensor."""
    starts_in_result = sizes.cumsum() - sizes
    shifts = np.repeat(starts - starts_in_result, sizes)
    return torch.from_numpy(np.arange(sizes.sum()) + shifts)


def _to_device(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """Copies named tensors to a device, through pinned memory if they go from the CPU to a GPU.

    Only a copy from pinned memory lets the CPU go on while the GPU is still busy.
    """

    def send(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return {name: send(tensor) for name, tensor in tensors.items()}


def plan(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Divides rows into micro-batches for each data-parallel rank. `lengths` maps each row to its tokens.

    The number of rows must be a multiple of `ranks`. All ranks get the same number of micro-batches, as ZeRO
    needs. Each holds `micro_batch` rows if that is given. Otherwise it holds at most `budget` tokens, or one
    row.
    """

    def tokens_in(rows: list[int]) -> int:
        return sum(lengths[row] for row in rows)

    if micro_batch:
        bins = balance(lengths, len(lengths) // micro_batch, micro_batch)
        return deal_to_ranks(bins, tokens_in, ranks)

    total = sum(min(length, budget) for length in lengths.values())
    fewest = math.ceil(total / (ranks * budget))
    for rounds in range(fewest, len(lengths) // ranks + 1):
        bins = balance(lengths, ranks * rounds, len(lengths))
        if all(len(rows) == 1 or tokens_in(rows) <= budget for rows in bins):
            break
    return deal_to_ranks(bins, tokens_in, ranks)


def plan_padded(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Divides rows into micro-batches for each rank, for a model that pads rows to the longest in a batch.

    Rows of similar lengths go together, so that little is padded. The arguments are those of `plan`.
    """

    def has_room(rows: list[int]) -> bool:
        longest = lengths[rows[0]]
        return len(rows) < (micro_batch or budget // longest)

    def padded_size(rows: list[int]) -> int:
        return len(rows) * lengths[rows[0]]

    bins: list[list[int]] = []
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        if bins and has_room(bins[-1]):
            bins[-1].append(row)
        else:
            bins.append([row])

    # Halve the largest micro-batches until every rank can get the same number.
    while len(bins) % ranks:
        largest = max((rows for rows in bins if len(rows) > 1), key=padded_size)
        index = bins.index(largest)
        half = len(largest) // 2
        bins[index : index + 1] = [largest[:half], largest[half:]]
    return [bins[rank::ranks] for rank in range(ranks)]


def deal_to_ranks(bins: list[list[int]], cost: Callable[[list[int]], int], ranks: int) -> Schedule:
    """Deals micro-batches out to the ranks in turn, the most costly first.

    Ranks wait for each other after every micro-batch, so those that run at the same time should cost about
    the same.
    """
    bins = sorted(bins, key=cost, reverse=True)
    return [bins[rank::ranks] for rank in range(ranks)]


def balance(lengths: dict[int, int], count: int, most_rows: int) -> list[list[int]]:
    """Divides rows into `count` bins with about equally many tokens, and at most `most_rows` rows each.

    Each row, the longest first, goes into the lightest bin that has room.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index = heapq.heappop(lightest)
        bins[index].append(row)
        if len(bins[index]) < most_rows:
            heapq.heappush(lightest, (tokens + lengths[row], index))
    return bins
