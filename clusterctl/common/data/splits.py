"""Picks the rows of a data set that data.train_split or data.eval_split asks for."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from clusterctl.common.config.data import Data
from clusterctl.common.config.sources import local_path
from clusterctl.common.data.data_sets import DataSet, Reader
from clusterctl.common.data.rows import Row
from clusterctl.errors import BadInput


def read_split(data_set: DataSet, data: Data, source: str, name: str, split: str) -> Iterator[Row]:
    """Returns the rows of a split, which may be written as for `datasets`: "train[:90%]+test", or "all"."""
    readers = dict(data_set.splits)
    wanted = "+".join(readers) if split == "all" and split not in readers else split
    names = [part.partition("[")[0].strip() for part in wanted.split("+")]

    is_trained_on = _is_among(source, data.sources)
    is_training = is_trained_on and split == data.train_split
    has_both_uses = is_trained_on and (not is_training or _is_among(source, data.eval_sets.values()))
    if data_set.undivided and not has_both_uses and len(set(names)) == 1:
        # A folder with a single table is read whole, like a file, whatever its split is called. But if an
        # unusual split name can only be meant for this source, that name must match.
        shares_the_key = len(data.sources if is_training else data.eval_sets) > 1
        if names[0] in ("train", "test") or shares_the_key:
            [readers[names[0]]] = data_set.splits.values()

    key = "data.train_split" if is_training else "data.eval_split"
    lacking = [one for one in names if one not in readers]
    if lacking:
        fix = f"set {key} to one of those"
        if len(readers) == 1 and has_both_uses:
            [only] = readers
            fix = (
                "name another source in data.eval, or divide this one, with "
                f'data.train_split = "{only}[:90%]" and data.eval_split = "{only}[90%:]"'
            )
        raise BadInput(f"{name} has no split {lacking[0]!r}, only {list(data_set.splits)}; {fix}")
    if wanted in readers:
        return readers[wanted]()
    return _sliced({one: readers[one] for one in names}, wanted, key)


def _is_among(source: str, sources: Iterable[str]) -> bool:
    return _identity(source) in map(_identity, sources)


def _identity(source: str) -> Path:
    """Returns a source's resolved path, so that two spellings of the same folder compare equal."""
    return (local_path(source) or Path(source)).resolve()


def _sliced(readers: dict[str, Reader], split: str, key: str) -> Iterator[Row]:
    """Yields the rows that a split expression such as "train[:90%]+test" selects."""
    import datasets

    lengths = {name: sum(1 for _ in read()) for name, read in readers.items()}
    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    except ValueError as error:
        raise BadInput(f'{key} is {split!r} ({error}); write it like "train" or "train[:90%]"') from None
    for part in parts:
        yield from itertools.islice(readers[part.splitname](), part.from_, part.to)
