"""Formats the one-line summary of a training step, which `submit` and the run's log show."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Tail, is_number, measures
from clusterctl.node.files import file_io

SHOWN = {"reward/mean": "reward", "kl": "KL", "loss": "loss"}


def step_line(step: int, steps: int | None, values: Mapping[str, float]) -> str:
    """Returns a step's summary, such as "step 3/100  reward 0.512  KL 0.004"."""
    figures = [f"{label} {values[key]:.3f}" for key, label in SHOWN.items() if key in values]
    position = f"step {step}/{steps}" if steps else f"step {step}"
    return "  ".join([position, *figures])


class StepLines:
    """Follows a run's metrics, and gives a summary line for each step that the run makes from now on."""

    def __init__(self, folder: Path) -> None:
        self._tail = Tail(partial(file_io.read, folder / protocol.METRICS))
        self._seen: set[int] = set()  # a resume cuts the file back, and it is then read from its start
        self.new()

    def new(self) -> list[str]:
        """Returns the lines of the steps that have ended since the last call."""
        try:
            return [*self._lines()]
        except OSError:
            return []

    def _lines(self) -> Iterator[str]:
        for row in filter(None, self._tail.new()):
            step, values = measures(row, 0)
            mark = hash(json.dumps(row))
            if step and mark not in self._seen:
                self._seen.add(mark)
                steps = int(row["steps"]) if is_number(row.get("steps")) else None
                yield step_line(step, steps, values)
