"""Tests which ranks can read or write a folder of the driver.

That another node has the same path does not show that it is the same folder.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clusterctl.trainer import byte_ranges
from clusterctl.trainer.byte_ranges import PartWriter, Receipt
from clusterctl.trainer.checkpoints import PARTIAL
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner

MARK_BYTES = 16


def readers(group: ActorGroup[Learner], folder: Path) -> list[int]:
    """Returns the ranks that can open a file which the driver has just made there, under a random name."""
    with _new_file(folder) as file:
        can_open = group.run(Learner.can_open, file)
    return [rank for rank in range(len(can_open)) if can_open[rank]]


def writes_through(writers: ActorGroup[PartWriter], folder: Path) -> list[bool]:
    """Returns for each writer whether its bytes arrive in a file that the driver and the others write too.

    They do not arrive through a read-only mount or an overlay. Nor do they where the last process to close
    a file replaces all of it, as in a mounted object store; to find that, the driver closes the file last.
    """
    driver_mark = secrets.token_bytes(MARK_BYTES)
    offsets = [(index + 1) * MARK_BYTES for index in range(len(writers))]
    marks = [(offset, secrets.token_bytes(MARK_BYTES)) for offset in offsets]

    with _new_file(folder) as file:
        os.truncate(file, MARK_BYTES * (len(writers) + 1))
        with os.fdopen(os.open(file, os.O_WRONLY), "wb", buffering=0) as opened:
            opened.write(driver_mark)
            writers.scatter(PartWriter.write, [[mark] for mark in marks], file)()

        driver_receipt = Receipt.of(0, driver_mark)
        return [byte_ranges.is_on_disk(file, [driver_receipt, Receipt.of(*mark)]) for mark in marks]


@contextmanager
def _new_file(folder: Path) -> Iterator[Path]:
    """Yields an empty file with a random name, inside `folder`, and removes it afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, "probe-", folder, ignore_cleanup_errors=True) as inside:
        file = Path(inside, secrets.token_hex(8))
        file.touch()
        yield file
