"""What `submit` shows while a job runs, and when it has ended."""

import json
import re
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from clusterctl import console
from clusterctl.cli.verb import Call
from clusterctl.jobs.follow import follow
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import Lines
from clusterctl.runner import protocol

SAMPLES_SHOWN = 3
# Ray puts the actor's name in brackets before what it prints.
_FOR_USER = re.compile(rf"(\([^)]*\) )?({protocol.NOTE}|{protocol.WARNING})(.*)")


class View:
    """A bar on a terminal, and a line for each step elsewhere."""

    def __init__(self, target: Target, earlier: Run | None, whole_log: bool) -> None:
        self.target, self.whole_log = target, whole_log
        self._before = target.store.call("tree", earlier.id) if earlier else {}
        self._last = ""  # the last line of metrics that was read
        self._step = 0
        self._times: deque[float] = deque(maxlen=10)
        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            SpinnerColumn(), BarColumn(20), text, console=console.out, disable=not console.out.is_terminal
        )
        self._task = self._bar.add_task("starting", total=None)

    def follow(self, run: Run) -> Run:
        log_size = self._before.get(protocol.LOG, [0])[0]
        self._log = Lines(self.target.store, f"{run.id}/{protocol.LOG}", log_size)
        self._metrics = Lines(self.target.store, f"{run.id}/{protocol.METRICS}")
        if self._before:
            self._new_metrics()
        if self.whole_log or not console.out.is_terminal:
            return follow(self.target, run, self._look)
        with self._bar:
            return follow(self.target, run, self._look)

    def _look(self, run: Run) -> None:
        for line in self._log.new(to_end=not run.live):
            found = _FOR_USER.fullmatch(console.plain(line))
            if self.whole_log:
                console.say(line)
            elif found:
                (console.warn if found[2] == protocol.WARNING else console.say)(found[3])
        for row in [] if self.whole_log else self._new_metrics():
            self._show_step(row)

    def _new_metrics(self) -> list[dict[str, Any]]:
        """A resume cuts the file back. That shows when the last line read is no longer in its place."""
        metrics, seen = self._metrics, self._last
        again = Lines(metrics.store, metrics.path, metrics.offset - len(seen.encode()) - 1 if seen else 0)
        lines = list(again.new())
        if seen and lines[:1] != [seen]:
            again.offset = 0
            lines = list(again.new())
            fresh = lines[-1:]
        else:
            fresh = lines[1:] if seen else lines
        self._metrics, self._last = again, lines[-1] if lines else ""
        return list(_rows(fresh))

    def _show_step(self, row: dict[str, Any]) -> None:
        if not {"step", "steps", "reward/mean", "kl", "time/step"} <= row.keys():
            return
        self._times.append(row["time/step"])
        left = console.duration((row["steps"] - row["step"]) * statistics.fmean(self._times))
        text = f"step {row['step']}/{row['steps']}  reward {row['reward/mean']:.3f}  KL {row['kl'] or 0:.3f}  {left} left"
        self._bar.update(self._task, description=text, completed=row["step"], total=row["steps"])
        if not console.out.is_terminal:
            console.say(text)

    def conclude(self, run: Run, call: Call) -> int:
        """Say how the run ended and what to do next, and return the exit status."""
        if run.status != protocol.SUCCEEDED:
            console.fail(f"{run.id} {run.status}" + (f": {run.message}" if run.message else ""))
            console.say(f"The whole log: {call.hint('logs', run.id)}")
            if not self.whole_log and self.target.store.call("tree", f"{run.id}/{protocol.CHECKPOINTS}"):
                console.say(f"Go on from its checkpoint: {call.hint('submit', '--resume', run.id)}")
            return 1
        folder = f"{self.target.store.root}/{run.id}"
        if self.whole_log:
            console.say(f"{run.id} {run.status}. Its folder is {folder} on the head", "green")
            console.say(f"Fetch it with: {call.hint('fetch', run.id, f'runs/{run.id}')}")
            return 0
        _show_samples(_rows(Lines(self.target.store, f"{run.id}/{protocol.SAMPLES}").new()))
        console.say(f"{run.id} {run.status}. The model is in {folder}/{protocol.MODEL} on the head", "green")
        console.say(
            f"Fetch it with: {call.hint('fetch', run.id, f'runs/{run.id}', '--only', protocol.MODEL)}"
        )
        return 0


def _rows(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:  # cut short by a failure
            continue
        if isinstance(row, dict):
            yield row


def _show_samples(rows: Iterable[dict[str, Any]]) -> None:
    """The same prompts before and after, where there was an evaluation."""
    first: dict[str, list[dict[str, Any]]] = {}
    last: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        split = row["split"]
        if split not in last or last[split][0]["step"] != row["step"]:
            last[split] = []
        last[split].append(row)
        first.setdefault(split, last[split])
    split = "eval" if "eval" in first else "train"
    for title, group in (("Before", first.get(split)), ("After", last.get(split))) if first else ():
        assert group
        console.say(
            f"{title} (step {group[0]['step']}, mean reward {statistics.fmean(r['reward'] for r in group):.2f})",
            "bold",
        )
        for row in group[:SAMPLES_SHOWN]:
            prompt, response = (" ".join(row[key].split()) for key in ("prompt", "response"))
            console.say(f"  {row['reward']:5.2f}  {prompt[-60:]} -> {response[:100]}")
