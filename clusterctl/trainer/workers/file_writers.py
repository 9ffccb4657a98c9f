"""Writes the chunks that learners have stored, each from its own node wherever that reaches the folder."""

import os
import secrets
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from clusterctl.common.runfolder.records import note, warn
from clusterctl.errors import Error
from clusterctl.trainer import byte_ranges
from clusterctl.trainer.byte_ranges import Chunk, PartWriter, Receipt
from clusterctl.trainer.workers import folder_access
from clusterctl.trainer.workers.actors import ActorGroup, Pending, Stored
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.placement_group import Slots

THREADS = 8  # of the driver, each with one chunk
ROUNDS_AT_ONCE = 2

Round = list[Stored[Chunk]]  # a chunk of each rank


class Writing(NamedTuple):
    """A round that is being written."""

    chunks: Round
    here: list[Future[list[Receipt]]]  # by the driver's threads
    direct: dict[int, int]  # `FileWriters.direct` when it began
    there: Pending[list[Receipt] | OSError]  # by the processes


class FileWriters:
    """A rank on another node that reaches the folder gets a process that writes for it.

    The driver's threads write the rest: from shared memory for the ranks of its own node, and for a rank that
    does not reach the folder after the chunk has crossed the network, once.
    """

    def __init__(self, group: ActorGroup[Learner], slots: Slots, folder: Path) -> None:
        self.name = group.name
        self.slots = group.slots
        local = group.beside_driver()
        remote = [rank for rank in range(len(group)) if rank not in local]
        seeing = sorted({*remote} & {*folder_access.readers(group, folder)}) if remote else []
        self.processes: ActorGroup[PartWriter] | None = None
        self.direct: dict[int, int] = {}  # each rank whose process is proved, and that one's index
        if seeing:
            places = [replace(group.slots[rank], gpus=()) for rank in seeing]
            self.processes = slots.start(f"{group.name} writer", PartWriter, places)
            proved = folder_access.writes_through(self.processes, folder)
            self.direct = {rank: index for index, rank in enumerate(seeing) if proved[index]}
        self.nearest = local or sorted(self.direct) or remote  # these hand over what all ranks have
        far = sorted({group.slots[rank].node for rank in remote if rank not in self.direct})
        if far:
            note(
                f"the run folder cannot be written from {', '.join(far)}, so any part of a checkpoint that "
                f"only a {group.name} there holds is sent to the head"
            )

    def write(self, file: Path, size: int, rounds: Iterable[Round]) -> int:
        """Returns the checksum.

        Until it is whole, the file has a random name, and no writer creates files. So one that is late, or
        left from a killed attempt, reaches no file but that of its own save.
        """
        draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}")
        draft.touch(exist_ok=False)
        os.truncate(draft, size)
        had_processes = bool(self.direct)
        receipts = []
        writing: deque[Writing] = deque()
        with ThreadPoolExecutor(THREADS, "writing") as threads:
            for chunks in rounds:
                writing.append(self._start(threads, chunks, draft))
                if len(writing) == ROUNDS_AT_ONCE:
                    receipts += self._finish(writing.popleft(), draft)
            while writing:
                receipts += self._finish(writing.popleft(), draft)
        checksum = byte_ranges.file_crc32(receipts, size)
        if checksum is None:
            raise Error(
                f"the {self.name}s' parts do not add up to {file.name}, so it was not saved. Earlier "
                "checkpoints are whole; install the tested version of DeepSpeed, or set train.zero_stage = 0"
            )
        if had_processes and not byte_ranges.holds(draft, receipts):
            raise Error(
                f"the storage lost bytes that several nodes wrote to {file}. Earlier checkpoints are whole; "
                "put cluster.storage on a file system that allows several writers, such as NFS, then resume"
            )
        draft.rename(file)
        return checksum

    def _start(self, threads: ThreadPoolExecutor, chunks: Round, file: Path) -> Writing:
        direct = self.direct.copy()
        here = [
            threads.submit(_write, chunk, file) for rank, chunk in enumerate(chunks) if rank not in direct
        ]
        if not (self.processes and direct):
            return Writing(chunks, here, direct, list)
        stored = {index: chunks[rank].reference for rank, index in direct.items()}
        given = [stored.get(index, []) for index in range(len(self.processes))]
        return Writing(chunks, here, direct, self.processes.scatter(PartWriter.write, given, file))

    def _finish(self, writing: Writing, file: Path) -> list[Receipt]:
        """What a process could not write, the driver does. So a full disk raises its error here."""
        chunks, here, direct, there = writing
        receipts = [receipt for thread in here for receipt in thread.result()]
        results = there()
        for rank, index in direct.items():
            result = results[index]
            receipts += _write(chunks[rank], file) if isinstance(result, OSError) else result
            if isinstance(result, OSError) and self.direct.pop(rank, None) is not None:
                warn(
                    f"{self.name} {rank} on {self.slots[rank]} cannot write in the run folder "
                    f"({result.strerror}), so from now on its parts are sent to the head"
                )
        return receipts


def _write(chunk: Stored[Chunk], file: Path) -> list[Receipt]:
    return byte_ranges.write(file, chunk.fetch())
