"""Feeds TensorBoard's files, and Weights & Biases if the job asks, from the run's metrics.jsonl."""

import atexit
import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Record, Tail, measures
from clusterctl.node.files import file_io
from clusterctl.runner.record import tracked_config
from clusterctl.runner.record.tensorboard import EventFile

TENSORBOARD = "tensorboard"  # in the run folder
LOOK_SECONDS = 2
FINISH_SECONDS = 60  # how long the end of a run waits for the trackers
# W&B would also send the output, the host's name, paths and packages, and the account's name.
NOTHING_OF_THE_HOST: dict[str, Any] = {
    "console": "off",
    "host": "cluster",
    "program": "clusterctl",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
Rows = Iterable[Record | None]


@contextlib.contextmanager
def publishing(folder: Path, job: dict[str, Any], log: Callable[[str], None]) -> Iterator[None]:
    """Sends the run's metrics to the trackers while the `with` block runs.

    A tracker that fails or hangs only causes a warning in `log`.
    """
    ended = threading.Event()

    def tail() -> Tail:
        return Tail(lambda offset: file_io.read(folder / protocol.METRICS, offset))

    def rows() -> Rows:
        """Yields each row of metrics as it is written, until the block ends. None marks a truncation."""
        metrics = tail()
        while not ended.wait(LOOK_SECONDS):
            yield from metrics.new()
        yield from metrics.new()

    def guard(name: str, feed: Callable[[], None]) -> None:
        """Runs one tracker's feed, and turns any error into a warning in the log."""
        try:
            feed()
        except Exception as error:
            log(f"{protocol.WARNING}{name} gets no more metrics from this run: {str(error) or repr(error)}")

    feeds = {"TensorBoard": lambda: _tensorboard(rows(), folder / TENSORBOARD)}
    if job.get("wandb"):
        # The rows that are in the file already were sent by the runner of an earlier attempt.
        sent = {_key(count, row) for count, row in enumerate(tail().new(), 1)}
        feeds["Weights & Biases"] = lambda: _wandb(rows(), sent, folder, job, log)

    threads = [
        threading.Thread(target=guard, args=(name, feed), name=name, daemon=True)
        for name, feed in feeds.items()
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        deadline = time.monotonic() + FINISH_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log(f"{protocol.WARNING}{thread.name} has not received all metrics after {FINISH_SECONDS} s")
                atexit._clear()  # or wandb would wait at exit, while the runner holds its resources


def _tensorboard(rows: Rows, folder: Path) -> None:
    """Writes rows to an event file. A row of None means that the metrics were truncated, and starts a new
    file.
    """
    file = None
    for row in rows:
        if file is None or row is None:
            file = EventFile(folder)
        if row is not None:
            file.add(row)


def _wandb(rows: Rows, sent: set[int], folder: Path, job: dict[str, Any], log: Callable[[str], None]) -> None:
    """Sends the rows that are not in `sent` to Weights & Biases.

    W&B cannot delete a row, so a step that is redone after a resume shows twice.
    """
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # no crash reports to a third party
    try:
        from wandb import Settings, init
    except ImportError:
        raise ImportError('the runtime lacks wandb; add "wandb" to runtime.packages, or install it') from None

    run = init(
        **job["wandb"],
        id=folder.name,
        name=folder.name,
        resume="allow",
        dir=folder,
        config=tracked_config.of(job),
        settings=Settings(silent=True, **NOTHING_OF_THE_HOST),
    )
    if not run.offline:
        log(f"{protocol.NOTE}Weights & Biases shows this run at {run.url}")
    run.define_metric("*", step_metric="step")
    count = 0
    for row in rows:
        count = 0 if row is None else count + 1
        if row is not None and _key(count, row) not in sent:
            sent.add(_key(count, row))
            step, numbers = measures(row, count)
            run.log({"step": step} | numbers)
    run.finish()


def _key(count: int, row: Record | None) -> int:
    """Returns a hash that identifies a row of metrics by its position and its contents."""
    return hash((count, json.dumps(row)))
