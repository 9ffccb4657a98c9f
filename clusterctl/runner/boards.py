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

from clusterctl.node import files
from clusterctl.runner import protocol
from clusterctl.runner.events import EventFile
from clusterctl.runner.scrub import without_passwords
from clusterctl.runner.tail import Row, Tail, measures

TENSORBOARD = "tensorboard"  # in the run folder
LOOK_SECONDS = 2
FINISH_SECONDS = 60  # that the end of a run waits for the boards
Rows = Iterable[Row | None]


@contextlib.contextmanager
def publishing(folder: Path, job: dict[str, Any], log: Callable[[str], None]) -> Iterator[None]:
    """While the block runs. A board that fails or hangs costs a warning in `log`, never the run."""
    ended = threading.Event()

    def tail() -> Tail:
        return Tail(lambda offset: files.read(str(folder / protocol.METRICS), offset))

    def rows() -> Rows:
        metrics = tail()
        while not ended.wait(LOOK_SECONDS):
            yield from metrics.new()
        yield from metrics.new()

    def guard(name: str, feed: Callable[[], None]) -> None:
        try:
            feed()
        except Exception as error:
            log(f"{protocol.WARNING}{name} gets no more metrics from this run: {str(error) or repr(error)}")

    feeds = {"TensorBoard": lambda: _tensorboard(rows(), folder / TENSORBOARD)}
    if job.get("wandb"):
        sent = {_key(*row) for row in enumerate(tail().new(), 1)}  # by the runner before a resume
        feeds["Weights & Biases"] = lambda: _wandb(rows(), sent, folder, job, log)
    threads = [threading.Thread(target=guard, args=feed, name=feed[0], daemon=True) for feed in feeds.items()]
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
                log(f"{protocol.WARNING}{thread.name} has not taken all metrics after {FINISH_SECONDS} s")
                atexit._clear()  # where wandb would wait on, while the runner keeps its place in the queue


def _tensorboard(rows: Rows, folder: Path) -> None:
    file = None
    for row in rows:
        if file is None or row is None:
            file = EventFile(folder)
        if row is not None:
            file.add(row)


def _wandb(rows: Rows, sent: set[int], folder: Path, job: dict[str, Any], log: Callable[[str], None]) -> None:
    """W&B cannot take a row back, so a step that is done again after a resume shows twice."""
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
        config=without_passwords({key: value for key, value in job.items() if key != "env"}),
        settings=Settings(console="off", silent=True, disable_git=True, x_disable_stats=True),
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


def _key(count: int, row: Row | None) -> int:
    return hash((count, json.dumps(row)))
