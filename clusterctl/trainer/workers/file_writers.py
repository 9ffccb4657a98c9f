"""Writes a checkpoint's file from the chunks that the learners have put in Ray's object store.

Each chunk is written from its own node if that node reaches the folder, and else by the driver.
"""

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
from clusterctl.trainer.workers.actors import ActorGroup, Pending, StoredResult
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.placement_group import Slots

THREADS = 8  # in the driver; each writes one chunk at a time
ROUNDS_AT_ONCE = 2

Round = list[StoredResult[Chunk]]  # one chunk from each rank


class PendingWrite(NamedTuple):
    """A round that is being written."""

    chunks: Round
    by_driver: list[Future[list[Receipt]]]  # the writes of the driver's threads
    direct: dict[int, int]  # `FileWriters.direct` as it was when the round began
    by_processes: Pending[list[Receipt] | OSError]  # the writes of the writer processes


class FileWriters:
    """Writes the files of one group of learners.

    A rank on another node that reaches the folder gets a process on that node, which writes for it. The
    driver's threads write the rest: from shared memory for the ranks of its own node, and for a rank that
    does not reach the folder after the chunk has crossed the network, once.
    """

    def __init__(self, group: ActorGroup[Learner], slots: Slots, folder: Path) -> None:
        self.name = group.name
        self.slots = group.slots
        self.processes: ActorGroup[PartWriter] | None = None
        self.direct: dict[int, int] = {}  # for each rank that has a working writer process, that one's index

        local = group.beside_driver()
        remote = [rank for rank in range(len(group)) if rank not in local]
        if remote:
            readers = folder_access.readers(group, folder)
            self._start_processes([rank for rank in remote if rank in readers], slots, folder)

        # The ranks that hand over the data which all ranks have: those from which it is cheapest to write.
        if local:
            self.nearest = local
        elif self.direct:
            self.nearest = sorted(self.direct)
        else:
            self.nearest = remote

        nodes_without_access = sorted({self.slots[rank].node for rank in remote if rank not in self.direct})
        if nodes_without_access:
            note(
                f"the run folder cannot be written from {', '.join(nodes_without_access)}, so any part of a "
                f"checkpoint that only a {group.name} there holds is sent to the head"
            )

    def _start_processes(self, ranks: list[int], slots: Slots, folder: Path) -> None:
        """Starts a writer process beside each of these ranks, and uses those whose test write arrives."""
        if not ranks:
            return
        without_gpus = [replace(self.slots[rank], gpus=()) for rank in ranks]
        self.processes = slots.start(f"{self.name} writer", PartWriter, without_gpus)
        works = folder_access.writes_through(self.processes, folder)
        self.direct = {rank: index for index, rank in enumerate(ranks) if works[index]}

    def write(self, file: Path, size: int, rounds: Iterable[Round]) -> int:
        """Writes a file of `size` bytes from the rounds' chunks, and returns its checksum.

        Until it is complete, the file has a random name, and no writer creates files. So a writer that is
        late, or left from a killed attempt, reaches no file but that of its own save.
        """
        temporary = file.with_name(f"{file.name}.{secrets.token_hex(8)}")
        temporary.touch(exist_ok=False)
        os.truncate(temporary, size)
        had_processes = bool(self.direct)
        receipts = self._write_rounds(rounds, temporary)

        checksum = byte_ranges.file_crc32(receipts, size)
        if checksum is None:
            raise Error(
                f"the {self.name}s' parts do not add up to {file.name}, so it was not saved. Earlier "
                "checkpoints are whole; install the tested version of DeepSpeed, or set train.zero_stage = 0"
            )
        if had_processes and not byte_ranges.is_on_disk(temporary, receipts):
            raise Error(
                f"the storage lost bytes that several nodes wrote to {file}. Earlier checkpoints are whole; "
                "put cluster.storage on a file system that allows several writers, such as NFS, then resume"
            )
        temporary.rename(file)
        return checksum

    def _write_rounds(self, rounds: Iterable[Round], file: Path) -> list[Receipt]:
        """Writes all rounds, a few at a time, and returns a receipt for each range that was written."""
        receipts = []
        under_way: deque[PendingWrite] = deque()
        with ThreadPoolExecutor(THREADS, "writing") as threads:
            for chunks in rounds:
                under_way.append(self._start(threads, chunks, file))
                if len(under_way) == ROUNDS_AT_ONCE:
                    receipts += self._finish(under_way.popleft(), file)
            while under_way:
                receipts += self._finish(under_way.popleft(), file)
        return receipts

    def _start(self, threads: ThreadPoolExecutor, chunks: Round, file: Path) -> PendingWrite:
        """Hands each chunk of a round to its rank's writer process, or else to a thread of the driver."""
        direct = self.direct.copy()
        by_driver = []
        for rank, chunk in enumerate(chunks):
            if rank not in direct:
                by_driver.append(threads.submit(_write, chunk, file))
        if not self.processes or not direct:
            return PendingWrite(chunks, by_driver, direct, by_processes=list)

        references = {index: chunks[rank].reference for rank, index in direct.items()}
        for_each_process = [references.get(index, []) for index in range(len(self.processes))]
        by_processes = self.processes.scatter(PartWriter.write, for_each_process, file)
        return PendingWrite(chunks, by_driver, direct, by_processes)

    def _finish(self, writing: PendingWrite, file: Path) -> list[Receipt]:
        """Waits until a round is written, and returns its receipts.

        The driver writes whatever a process could not, so a full disk raises its error here.
        """
        receipts = []
        for future in writing.by_driver:
            receipts += future.result()

        results = writing.by_processes()
        for rank, index in writing.direct.items():
            result = results[index]
            if isinstance(result, OSError):
                receipts += _write(writing.chunks[rank], file)
                self._stop_using_process(rank, result)
            else:
                receipts += result
        return receipts

    def _stop_using_process(self, rank: int, error: OSError) -> None:
        if rank not in self.direct:  # an earlier round has failed too
            return
        del self.direct[rank]
        warn(
            f"{self.name} {rank} on {self.slots[rank]} cannot write in the run folder "
            f"({error.strerror}), so from now on its parts are sent to the head"
        )


def _write(chunk: StoredResult[Chunk], file: Path) -> list[Receipt]:
    return byte_ranges.write(file, chunk.fetch())
