"""The line that stands for a step, in `submit` and in the run's log."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Tail, is_number, measures
from clusterctl.node.files import file_io

SHOWN = {"reward/mean": "reward", "kl": "KL", "loss": "loss"}


def step_line(step: int, steps: int | None, values: Mapping[str, float]) -> str:
    figures = [f"{label} {values[key]:.3f}" for key, label in SHOWN.items() if key in values]
    return "  ".join([f"step {step}" + (f"/{steps}" if steps else ""), *figures])


class StepLines:
    """Gives a line for each step that the run makes from now on."""

    def __init__(self, folder: Path) -> None:
        self._tail = Tail(partial(file_io.read, folder / protocol.METRICS))
        self._seen: set[int] = set()  # a resume cuts the file back, and it is then read from its start
        self.new()

    def new(self) -> list[str]:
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
                yield step_line(step, int(row["steps"]) if is_number(row.get("steps")) else None, values)
