"""Writes a run's metrics, samples, notes and warnings."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder import protocol, redact

Metrics = dict[str, float]

TRAIN_SAMPLES = 4  # responses that are recorded at each step


def note(text: str) -> None:
    """Prints a note to the run's log, in the form that the live view shows."""
    print(protocol.NOTE + text, flush=True)


def warn(text: str) -> None:
    """Prints a warning to the run's log, in the form that the live view shows."""
    print(protocol.WARNING + text, flush=True)


def progress() -> None:
    """Tells the runner that the run is not stuck, during long work that writes nothing.

    It touches a file in the run folder, since the runner watches the files' times.
    """
    with contextlib.suppress(KeyError, OSError):
        os.utime(Path(os.environ[protocol.RUN_DIR], protocol.LOCK))


@contextlib.contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Stores the duration of the `with` block in `metrics`, as `time/PHASE` in seconds."""
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start


def append(file: Path, lines: Iterable[dict[str, Any]]) -> None:
    """Appends rows as JSON lines, with secrets hidden.

    It syncs the file to disk, so that a checkpoint is never ahead of the metrics and samples.
    """
    lines = redact.blank([*lines])
    with file.open("a", encoding="utf-8") as out:
        out.write("".join(json.dumps(line) + "\n" for line in lines))
        out.flush()
        os.fsync(out.fileno())


def cut_back(file: Path, step: int) -> None:
    """Truncates a file of JSON lines after the last complete line whose step is at most `step`."""
    with file.open("ab+") as records:
        records.seek(0)
        size = 0
        for line in records:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except ValueError:  # a power cut may leave anything after the last sync
                break
            size += len(line)
        records.truncate(size)
