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

ROUNDS_AHEAD = 2  # calls of `restore_chunk` that are under way at a time


def restore(group: ActorGroup[Learner], checkpoint: SavedCheckpoint, role: str) -> None:
    """Loads a role's file into the group's ranks, and checks the bytes that they got.

    Ranks that reach the folder read the file themselves, and the driver sends the others their parts.
    """
    readers: list[int] = []
    with contextlib.suppress(OSError):  # a full disk has no room for the test file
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
    """Loads the file, and returns whether the bytes that the ranks got have its checksum.

    Raises an error if the file itself is damaged.
    """
    layout = checkpoint.layout(role)
    try:
        wanted = group.run(Learner.begin_restore, role, layout)
    except Error:
        checkpoint.verify(role)  # a damaged header looks like another model's
        raise

    receipts = [Receipt.of(0, layout.header)]
    receipts += _load_chunks(group, checkpoint.file(role), wanted, readers)
    if byte_ranges.file_crc32(receipts, layout.size) == checkpoint.checksums[role]:
        return True
    checkpoint.verify(role)
    return False


def _load_chunks(
    group: ActorGroup[Learner], file: Path, wanted: list[list[list[Range]]], readers: list[int]
) -> Iterator[Receipt]:
    """Has each rank load its chunks, and yields their receipts. `wanted[rank][round]` lists byte ranges."""
    under_way: deque[Pending[list[Receipt]]] = deque()

    def finish_oldest() -> Iterator[Receipt]:
        wait = under_way.popleft()
        for receipts in wait():
            yield from receipts

    for ranges_by_rank in itertools.zip_longest(*wanted, fillvalue=[]):
        sources = _sources(group, file, ranges_by_rank, readers)
        under_way.append(group.scatter(Learner.restore_chunk, sources))
        if len(under_way) == ROUNDS_AHEAD:
            yield from finish_oldest()
    while under_way:
        yield from finish_oldest()


def _sources(
    group: ActorGroup[Learner], file: Path, wanted: tuple[list[Range], ...], readers: list[int]
) -> list[Any]:
    """Returns for each rank the file, if the rank reads that itself, or else its chunk.

    Ranks that want the same ranges share one stored chunk, which then crosses to a node only once.
    """
    stored: dict[tuple[Range, ...], Any] = {}
    sources: list[Any] = []
    for rank, ranges in enumerate(wanted):
        if rank in readers:
            sources.append(file)
            continue
        key = tuple(ranges)
        if key not in stored:
            stored[key] = group.share(byte_ranges.read(file, key))
        sources.append(stored[key])
    return sources
