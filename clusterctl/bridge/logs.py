"""Parses OpenRLHF's and verl's output into a run's metrics.jsonl and samples.jsonl.

Both files get the same format as the built-in trainer's.
"""

import contextlib
import json
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clusterctl.bridge import hooks
from clusterctl.common.runfolder import protocol, records
from clusterctl.rewards import adapters
from clusterctl.rewards.base import Grade, summary

LogRecord = dict[str, Any]
_NUMBER = r"(?:[\w.]+\()?(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"  # also as np.float64(0.5) or tensor(0.5)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

OPENRLHF_NAMES = {
    "rollout/reward_mean": "reward/mean",
    "rollout/response_length_mean": "response/length",
    "rollout/truncated_rate": "response/cut_off",
    "timing/step_total": "time/step",
    "timing/generation": "time/generate",
    "timing/make_experience": "time/score",
    "timing/ppo_train": "time/train",
    "timing/broadcast": "time/sync",
    "kl": "kl",
    "eval_default_pass1": "eval/reward",
}
VERL_NAMES = {
    "critic/score/mean": "reward/mean",
    "response_length/mean": "response/length",
    "response_length/clip_ratio": "response/cut_off",
    "timing_s/step": "time/step",
    "timing_s/gen": "time/generate",
    "timing_s/update_actor": "time/train",
    "timing_s/update_weights": "time/sync",
    "actor/reward_kl_penalty": "kl",
    "actor/kl_loss": "kl",
    "actor/entropy": "entropy",
    "val-core/job/acc/mean@1": "eval/reward",
    "val-core/job/reward/mean@1": "eval/reward",
}


def openrlhf_ppo(line: str) -> LogRecord | None:
    """Returns the metrics in a line of OpenRLHF's PPO output, or None if the line has none."""
    heading = r"(?:Global step|Eval at step|Evaluation completed .* global_step)"
    found = re.search(heading + r" (\d+)[:,].*?(\{.*)", line)
    if not found:
        return None
    return _row(found[1], re.findall(rf"'([^']+)': {_NUMBER}", found[2]), OPENRLHF_NAMES, "openrlhf")


def verl(line: str, max_new_tokens: int = 0) -> LogRecord | None:
    """Returns the metrics in a line of verl's output, or None if the line has none."""
    found = re.search(r"\bstep:(\d+)( - .*)", line)
    if not found:
        return None
    row = _row(found[1], re.findall(rf" - ([^:]+):{_NUMBER}", found[2]), VERL_NAMES, "verl")
    longest = row.get("verl/response_length/max") or max_new_tokens
    if longest < max_new_tokens:
        # verl counts the step's longest responses as cut off, even if they are below the limit.
        row["response/cut_off"] = 0.0
    return row


def openrlhf_sft(line: str) -> LogRecord | None:
    """Returns the metrics in a line of OpenRLHF's SFT output, or None if the line has none.

    OpenRLHF's SFT reports only on progress bars, so the lines of the training steps are printed by our hook.
    """
    found = re.search(rf"Eval stage of steps (\d+): 100%.*gpt_loss={_NUMBER}", line)
    if found:
        return {"step": int(found[1]), "eval/loss": _finite(found[2])}
    found = re.search(rf"{hooks.STEP}(\d+)( .*)", line)
    if found:
        values = re.findall(rf" (\S+)={_NUMBER}", found[2])
        return {"step": int(found[1])} | {name: _finite(text) for name, text in values}
    return None


class SampleWriter:
    """Writes samples.jsonl from the sample responses that the reward adapter prints in the trainer's log.

    A sample carries no step number, so it is held until the trainer logs its next step, and is filed under
    that step.
    """

    # Ray forwards each process's output separately, so an evaluation's samples may come after its metrics.
    LATE_SECONDS = 2

    def __init__(self, file: Path) -> None:
        self._file = file
        self._begun = False
        self._waiting: dict[str, dict[str, LogRecord]] = {"train": {}, "eval": {}}  # by prompt
        self._evaluated = (0, -math.inf)  # the step and the time of the last evaluation

    def take(self, line: str) -> None:
        """Takes a log line that holds a sample, and keeps the first sample for each prompt."""
        with contextlib.suppress(ValueError):  # Ray cut the line, or added how often it was repeated
            sample = json.loads(line.partition(adapters.SAMPLE)[2])
            self._waiting[sample["split"]].setdefault(sample["prompt"], sample)
        step, when = self._evaluated
        if time.monotonic() < when + self.LATE_SECONDS:
            self._write("eval", step)

    def close(self, row: LogRecord) -> None:
        """Writes the waiting samples under the step of a metrics row that the trainer has just logged."""
        if "time/step" in row:
            self._write("train", row["step"], records.TRAIN_SAMPLES)
        if "eval/reward" in row:
            self._evaluated = (row["step"], time.monotonic())
            self._write("eval", row["step"])

    def _write(self, split: str, step: int, limit: int | None = None) -> None:
        """Appends the waiting "train" or "eval" samples to samples.jsonl, at most `limit` of them."""
        samples = [{"step": step} | sample for sample in self._waiting[split].values()][:limit]
        if not samples:
            return

        if not self._begun:  # remove the samples of an earlier attempt that got further
            last_kept_step = step if split == "eval" and step else step - 1
            records.cut_back(self._file, last_kept_step)
        self._begun = True
        self._waiting[split] = {}
        records.append(self._file, samples)


class MetricsWriter:
    """Writes metrics.jsonl from a trainer's output, with one line for each step and its evaluation.

    When a run resumes from a checkpoint, the lines of later steps are removed.
    """

    def __init__(
        self, file: Path, read: Callable[[str], LogRecord | None], steps: int | None, cut_off: float = 1
    ) -> None:
        self._file = file
        self._read = read
        self._steps = steps
        self._cut_off = cut_off  # warn once if a larger share of responses is cut off
        self._last: LogRecord = {}
        self._initial: LogRecord = {}
        self._grades: list[Grade] = []  # of the responses since the last step, if they have parts or failed
        self.samples = SampleWriter(file.with_name(protocol.SAMPLES))

    @property
    def step(self) -> int:
        """The last step of this attempt, or 0 before its first."""
        return int(self._last.get("step", 0))

    def take_grade(self, line: str) -> None:
        """Takes a log line with one response's reward parts or error, for the next step's metrics."""
        with contextlib.suppress(ValueError):  # Ray cut the line
            self._grades.append(Grade(0.0, **json.loads(line.partition(adapters.GRADE)[2])))

    def take(self, line: str) -> None:
        """Parses a line of the trainer's output, and records its metrics if it has any."""
        row = self._read(_COLOUR.sub("", line))
        if not row:
            return

        is_training_step = "time/step" in row
        if not is_training_step and row["step"] < self.step:  # a late asynchronous evaluation
            row["step"] = self.step
        self.samples.close(row)

        if row["step"] == 0:  # verl evaluates once before it trains
            self._initial = {"initial/reward": row["eval/reward"]} if "eval/reward" in row else {}
        elif is_training_step:
            row = row | summary(self._grades, counts_errors=False)
            self._grades = []
            self._write(row)
        elif row["step"] == self._last.get("step"):  # an evaluation is added to its step's line
            self._write(self._last | row)

    def _write(self, row: LogRecord) -> None:
        """Appends a step's row to metrics.jsonl, replacing any rows of that step or a later one."""
        if row["step"] != self._last.get("step", -1) + 1:
            records.cut_back(self._file, row["step"] - 1)

        defaults: LogRecord = {"step": row["step"]}
        if self._steps:
            defaults["steps"] = self._steps
        if "loss" not in row:
            defaults["kl"] = None
        self._last = defaults | self._initial | row
        self._initial = {}
        records.append(self._file, [self._last])

        share = row.get("response/cut_off") or 0
        if share > self._cut_off:
            self._cut_off = 1
            records.warn(
                f"{share:.0%} of step {row['step']}'s responses were cut off; see rollout.max_new_tokens"
            )


def _row(step: str, pairs: list[tuple[str, str]], names: dict[str, str], trainer: str) -> LogRecord:
    """Builds a metrics row, renaming the metrics in `names` and prefixing the others with `trainer`."""
    return {"step": int(step)} | {names.get(key, f"{trainer}/{key}"): _finite(text) for key, text in pairs}


def _finite(text: str) -> float | None:
    """Parses a number, and returns None for NaN or infinity, which JSON cannot hold."""
    return float(text) if math.isfinite(float(text)) else None
