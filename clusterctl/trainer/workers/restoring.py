"""Loads a checkpoint into the learners. Each rank gets only the ranges of the file that it holds."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder.records import warn
from clusterctl.errors import Error
from clusterctl.trainer import byte_ranges
from clusterctl.trainer.byte_ranges import Range, Receipt
from clusterctl.trainer.checkpoints import SavedCheckpoint
from clusterctl.trainer.workers import folder_access
from clusterctl.trainer.workers.actors import ActorGroup, Pending
from clusterctl.trainer.workers.learner import Learner

ROUNDS_AHEAD = 2


def restore(group: ActorGroup[Learner], checkpoint: SavedCheckpoint, role: str) -> None:
    """Ranks that reach the folder read the file themselves, and the driver sends the others their parts."""
    readers: list[int] = []
    with contextlib.suppress(OSError):  # a full disk has no room for the proof
        readers = folder_access.readers(group, checkpoint.folder.parent)
    is_loaded = _load(group, checkpoint, role, readers)
    if readers and not is_loaded:
        warn(f"a {group.name} reads other bytes from {checkpoint.file(role)} than the head, which sends them")
        is_loaded = _load(group, checkpoint, role, [])
    if not is_loaded:
        raise Error(
            f"the {group.name}s' parts do not add up to {checkpoint.file(role)}, which is whole; "
            "install the tested version of DeepSpeed, or set train.zero_stage = 0"
        )
    group.run(Learner.end_restore, role)


def _load(group: ActorGroup[Learner], checkpoint: SavedCheckpoint, role: str, readers: list[int]) -> bool:
    """Tells whether the bytes that the ranks loaded have the file's checksum. A damaged file raises."""
    layout = checkpoint.layout(role)
    try:
        wanted = group.run(Learner.begin_restore, role, layout)
    except Error:
        checkpoint.verify(role)  # a damaged header looks like another model's
        raise
    receipts = [Receipt.of(0, layout.header), *_load_chunks(group, checkpoint.file(role), wanted, readers)]
    if byte_ranges.file_crc32(receipts, layout.size) == checkpoint.checksums[role]:
        return True
    checkpoint.verify(role)
    return False


def _load_chunks(
    group: ActorGroup[Learner], file: Path, wanted: list[list[list[Range]]], readers: list[int]
) -> Iterator[Receipt]:
    calls: deque[Pending[list[Receipt]]] = deque()
    for ranges in itertools.zip_longest(*wanted, fillvalue=[]):
        calls.append(group.scatter(Learner.restore_chunk, _sources(group, file, ranges, readers)))
        if len(calls) == ROUNDS_AHEAD:
            yield from itertools.chain(*calls.popleft()())
    while calls:
        yield from itertools.chain(*calls.popleft()())


def _sources(
    group: ActorGroup[Learner], file: Path, wanted: tuple[list[Range], ...], readers: list[int]
) -> list[Any]:
    """Returns the file for a rank that reads it, and else its chunk. Equal chunks reach a node once."""
    sent = {rank: tuple(ranges) for rank, ranges in enumerate(wanted) if rank not in readers}
    chunks = {ranges: group.share(byte_ranges.read(file, ranges)) for ranges in set(sent.values())}
    return [chunks[sent[rank]] if rank in sent else file for rank in range(len(wanted))]
