"""Copies files out of the learners into their nodes' object stores, ahead of the writing."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path

from clusterctl.trainer.tensor_stream import CHUNK_BYTES
from clusterctl.trainer.workers.actors import Pending, Stored
from clusterctl.trainer.workers.file_writers import ROUNDS_AT_ONCE, FileWriters, Round
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.roles import Workers

STORE_SHARE = 0.5  # of the nodes' object stores
ROUNDS_AHEAD = 2  # calls that a learner has been given, so that it never waits for the driver


class Snapshot:
    """Some of the learners' files, which are written one after the other.

    Each rank stores its own chunks, one in a round. Once the last is there, `taken` is set, and the weights
    may change. Where the stores cannot hold all, that is when the rest has been written.
    """

    def __init__(self, workers: Workers, writers: dict[str, FileWriters]) -> None:
        """`writers` has those of each file, in the order of the files."""
        self.workers = workers
        self.writers = writers
        self.taken = threading.Event()
        self._files = deque(writers)
        self._sizes = {what: workers.holder(what).run(Learner.file_size, what)[0] for what in writers}
        self._rounds = self._ahead(room_for_rounds(workers))

    def write(self, what: str, file: Path) -> int:
        """Returns the checksum."""
        expected = self._files.popleft()
        assert what == expected, expected
        checksum = self.writers[what].write(file, self._sizes[what], iter(self._rounds.__next__, None))
        if not self._files:
            self._rounds.close()  # or it would keep the last chunks in the stores
        return checksum

    def _ahead(self, room: int) -> Generator[Round | None, None, None]:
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
        self.workers.sleep_engines()
        group = self.workers.holder(what)
        calls: deque[Pending[Stored]] = deque()
        for _ in range(max(group.run(Learner.begin_save, what, self.writers[what].nearest))):
            calls.append(group.start_stored(Learner.copy_chunk))
            if len(calls) == ROUNDS_AHEAD:
                yield calls.popleft()()
        while calls:
            yield calls.popleft()()


def room_for_rounds(workers: Workers) -> int:
    """Returns how many rounds may wait, besides those that are being copied or written."""
    each_rank = min(group.store_bytes() / len(group) for group in workers.groups)
    return max(0, int(STORE_SHARE * each_rank / CHUNK_BYTES) - ROUNDS_AHEAD - ROUNDS_AT_ONCE + 1)
