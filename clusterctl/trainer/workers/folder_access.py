"""Finds out which ranks reach one of the driver's folders. The same path on another node proves nothing."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clusterctl.trainer import byte_ranges
from clusterctl.trainer.byte_ranges import PartWriter
from clusterctl.trainer.checkpoints import PARTIAL
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner

MARK_BYTES = 16


def readers(group: ActorGroup[Learner], folder: Path) -> list[int]:
    """Returns the ranks that can open a file which the driver has just made there, under a random name."""
    with _new_file(folder) as file:
        return [rank for rank, sees in enumerate(group.run(Learner.sees, file)) if sees]


def writes_through(writers: ActorGroup[PartWriter], folder: Path) -> list[bool]:
    """Tells for each writer whether its bytes reach the driver's file, beside those of the others.

    They do not through a read-only mount or an overlay, nor where the last to close a file replaces all
    of it, as in a mounted object store. So the driver has the file open meanwhile, and closes it last.
    """
    own, *marks = [(index * MARK_BYTES, secrets.token_bytes(MARK_BYTES)) for index in range(len(writers) + 1)]
    with _new_file(folder) as file:
        os.truncate(file, MARK_BYTES * (len(writers) + 1))
        with os.fdopen(os.open(file, os.O_WRONLY), "wb", buffering=0) as out:
            out.write(own[1])
            writers.scatter(PartWriter.write, [[mark] for mark in marks], file)()
        return [
            byte_ranges.holds(file, [byte_ranges.Receipt.of(*one) for one in (own, mark)]) for mark in marks
        ]


@contextmanager
def _new_file(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, "probe-", folder, ignore_cleanup_errors=True) as inside:
        file = Path(inside, secrets.token_hex(8))
        file.touch()
        yield file
