"""Copies files out of the learners into their nodes' object stores, ahead of the writing."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path

from clusterctl.trainer.tensor_stream import CHUNK_BYTES
from clusterctl.trainer.workers.actors import Pending, StoredResult
from clusterctl.trainer.workers.file_writers import ROUNDS_AT_ONCE, FileWriters, Round
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.worker_groups import Workers

STORE_SHARE = 0.5  # of the nodes' object stores
ROUNDS_AHEAD = 2  # calls that a learner has been given, so that it never waits for the driver


class Snapshot:
    """A copy of some of the learners' files as they are now. The files are written one after the other.

    In each round, each rank puts one of its chunks in its node's object store. Once the last chunk is there,
    `taken` is set, and the weights may change. If the stores cannot hold all chunks, that happens only when
    enough of them have been written.
    """

    def __init__(self, workers: Workers, writers: dict[str, FileWriters]) -> None:
        """`writers` maps each file to its writers, in the order in which the files will be written."""
        self.workers = workers
        self.writers = writers
        self.taken = threading.Event()
        self._files = deque(writers)
        self._sizes = {what: workers.holder(what).run(Learner.file_size, what)[0] for what in writers}
        self._rounds = self._ahead(room_for_rounds(workers))

    def write(self, what: str, file: Path) -> int:
        """Writes the next file, which must be `what`, and returns its checksum."""
        expected = self._files.popleft()
        assert what == expected, expected
        own_rounds = iter(self._rounds.__next__, None)  # up to the None that ends this file
        checksum = self.writers[what].write(file, self._sizes[what], own_rounds)
        if not self._files:
            self._rounds.close()  # or it would keep the last chunks in the stores
        return checksum

    def _ahead(self, room: int) -> Generator[Round | None, None, None]:
        """Yields the rounds of all files, and copies up to `room` rounds ahead of the one that it yields."""
        held: deque[Round | None] = deque()  # None ends a file
        for what in self.writers:
            for chunks in self._copy_out(what):
                held.append(chunks)
                while len(held) > room:
                    yield held.popleft()
            held.append(None)
        self.taken.set()
        while held:
            yield held.popleft()

    def _copy_out(self, what: str) -> Iterator[Round]:
        """Yields the rounds of one file, as the learners put them in the object stores."""
        self.workers.sleep_engines()
        group = self.workers.holder(what)
        chunks_by_rank = group.run(Learner.begin_save, what, self.writers[what].nearest)

        calls: deque[Pending[StoredResult]] = deque()
        for _ in range(max(chunks_by_rank)):
            calls.append(group.start_stored(Learner.copy_chunk))
            if len(calls) == ROUNDS_AHEAD:
                yield _wait_for_oldest(calls)
        while calls:
            yield _wait_for_oldest(calls)


def _wait_for_oldest(calls: deque[Pending[StoredResult]]) -> Round:
    """Removes the oldest call and returns its result. No reference to the call stays to pin its chunks."""
    wait = calls.popleft()
    return wait()


def room_for_rounds(workers: Workers) -> int:
    """Returns how many rounds may wait, besides those that are being copied or written."""
    bytes_per_rank = min(group.store_bytes() / len(group) for group in workers.groups)
    rounds = int(STORE_SHARE * bytes_per_rank / CHUNK_BYTES)
    return max(0, rounds - ROUNDS_AHEAD - ROUNDS_AT_ONCE + 1)
