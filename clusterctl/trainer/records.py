"""What the user reads: metrics, samples, notes and warnings."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clusterctl.config.ppo import Rollout
from clusterctl.runner import protocol

Metrics = dict[str, float]

TRAIN_SAMPLES = 4  # written down at each step
EARLY_STEPS = 10  # later, equal rewards more likely mean that the task is solved


def note(text: str) -> None:
    print(protocol.NOTE + text, flush=True)


def warn(text: str) -> None:
    print(protocol.WARNING + text, flush=True)


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start


def append(file: Path, lines: Iterable[dict[str, Any]]) -> None:
    """On disk when it returns, so that a checkpoint is never ahead of the records."""
    with file.open("a", encoding="utf-8") as out:
        out.write("".join(json.dumps(line) + "\n" for line in lines))
        out.flush()
        os.fsync(out.fileno())


def cut_back(file: Path, step: int) -> None:
    """Keep the whole lines up to `step`."""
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


class Warnings:
    """Signs that a run will learn nothing. Each is told once."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.told: set[str] = set()

    def check(self, metrics: Metrics) -> None:
        if metrics["step"] <= EARLY_STEPS and metrics["reward/min"] == metrics["reward/max"]:
            self._tell(
                "flat",
                f"every response of step {metrics['step']} got the reward {metrics['reward/max']:g}, which "
                "teaches nothing; if that goes on, check the reward and data.answer against samples.jsonl",
            )
        if metrics["response/cut_off"] > self.rollout.warn_cut_off:
            self._tell(
                "cut off",
                f"{metrics['response/cut_off']:.0%} of the responses of step {metrics['step']} were cut off "
                f"at rollout.max_new_tokens = {self.rollout.max_new_tokens}; "
                "raise it if the reward needs their ends",
            )

    def _tell(self, kind: str, text: str) -> None:
        if kind not in self.told:
            self.told.add(kind)
            warn(text)
