"""Reads a trainer's output, and writes metrics.jsonl and samples.jsonl in the built-in trainer's format."""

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
    heading = r"(?:Global step|Eval at step|Evaluation completed .* global_step)"
    found = re.search(heading + r" (\d+)[:,].*?(\{.*)", line)
    if not found:
        return None
    return _row(found[1], re.findall(rf"'([^']+)': {_NUMBER}", found[2]), OPENRLHF_NAMES, "openrlhf")


def verl(line: str, max_new_tokens: int = 0) -> LogRecord | None:
    found = re.search(r"\bstep:(\d+)( - .*)", line)
    if not found:
        return None
    row = _row(found[1], re.findall(rf" - ([^:]+):{_NUMBER}", found[2]), VERL_NAMES, "verl")
    if (row.get("verl/response_length/max") or max_new_tokens) < max_new_tokens:
        row["response/cut_off"] = 0.0  # verl counts those that are as long as the step's longest
    return row


def openrlhf_sft(line: str) -> LogRecord | None:
    """Parse the steps that our hook prints, since OpenRLHF's SFT reports only on progress bars."""
    found = re.search(rf"Eval stage of steps (\d+): 100%.*gpt_loss={_NUMBER}", line)
    if found:
        return {"step": int(found[1]), "eval/loss": _finite(found[2])}
    found = re.search(rf"{hooks.STEP}(\d+)( .*)", line)
    if found:
        values = re.findall(rf" (\S+)={_NUMBER}", found[2])
        return {"step": int(found[1])} | {name: _finite(text) for name, text in values}
    return None


class SampleWriter:
    """Records the samples that the reward adapter prints, under the next step that the trainer logs."""

    LATE_SECONDS = 2  # Ray forwards each process's output on its own, so an evaluation's may trail its line

    def __init__(self, file: Path) -> None:
        self._file = file
        self._begun = False
        self._waiting: dict[str, dict[str, LogRecord]] = {"train": {}, "eval": {}}  # by prompt
        self._evaluated = (0, -math.inf)  # the step, and when

    def take(self, line: str) -> None:
        with contextlib.suppress(ValueError):  # Ray cut the line, or added how often it was repeated
            sample = json.loads(line.partition(adapters.SAMPLE)[2])
            self._waiting[sample["split"]].setdefault(sample["prompt"], sample)
        step, when = self._evaluated
        if time.monotonic() < when + self.LATE_SECONDS:
            self._write("eval", step)

    def close(self, row: LogRecord) -> None:
        if "time/step" in row:
            self._write("train", row["step"], records.TRAIN_SAMPLES)
        if "eval/reward" in row:
            self._evaluated = (row["step"], time.monotonic())
            self._write("eval", row["step"])

    def _write(self, split: str, step: int, most: int | None = None) -> None:
        samples = [{"step": step} | sample for sample in self._waiting[split].values()][:most]
        if samples:
            if not self._begun:  # an earlier attempt may have come further
                records.cut_back(self._file, step if split == "eval" and step else step - 1)
            self._begun = True
            self._waiting[split] = {}
            records.append(self._file, samples)


class MetricsWriter:
    """Writes a line for each step, which includes its evaluation. A resume drops the later lines."""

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
        with contextlib.suppress(ValueError):  # Ray cut the line
            self._grades.append(Grade(0.0, **json.loads(line.partition(adapters.GRADE)[2])))

    def take(self, line: str) -> None:
        row = self._read(_COLOUR.sub("", line))
        if not row:
            return
        if "time/step" not in row and row["step"] < self.step:  # a late asynchronous evaluation
            row["step"] = self.step
        self.samples.close(row)
        if row["step"] == 0:  # verl evaluates once before it trains
            self._initial = {"initial/reward": row["eval/reward"]} if "eval/reward" in row else {}
            return
        if "time/step" not in row:
            if row["step"] != self._last.get("step"):
                return
            row = self._last | row
        else:
            row = row | summary(self._grades, counts_errors=False)
            self._grades = []
        if row["step"] != self._last.get("step", -1) + 1:
            records.cut_back(self._file, row["step"] - 1)
        defaults = ({"steps": self._steps} if self._steps else {}) | ({} if "loss" in row else {"kl": None})
        self._last = {"step": row["step"]} | defaults | self._initial | row
        self._initial = {}
        records.append(self._file, [self._last])
        share = row.get("response/cut_off") or 0
        if share > self._cut_off:
            self._cut_off = 1
            records.warn(
                f"{share:.0%} of step {row['step']}'s responses were cut off; see rollout.max_new_tokens"
            )


def _row(step: str, pairs: list[tuple[str, str]], names: dict[str, str], trainer: str) -> LogRecord:
    return {"step": int(step)} | {names.get(key, f"{trainer}/{key}"): _finite(text) for key, text in pairs}


def _finite(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None
