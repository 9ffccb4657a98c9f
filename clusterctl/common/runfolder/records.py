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
    print(protocol.NOTE + text, flush=True)


def warn(text: str) -> None:
    print(protocol.WARNING + text, flush=True)


def progress() -> None:
    """Tell the runner that the run is not stuck, though it writes nothing. It watches the files' times."""
    with contextlib.suppress(KeyError, OSError):
        os.utime(Path(os.environ[protocol.RUN_DIR], protocol.LOCK))


@contextlib.contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start


def append(file: Path, lines: Iterable[dict[str, Any]]) -> None:
    """Append JSON lines and sync them to disk, so that a checkpoint is never ahead of the records."""
    lines = redact.blank([*lines])
    with file.open("a", encoding="utf-8") as out:
        out.write("".join(json.dumps(line) + "\n" for line in lines))
        out.flush()
        os.fsync(out.fileno())


def cut_back(file: Path, step: int) -> None:
    """Truncate the file after the last complete line of `step`."""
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
