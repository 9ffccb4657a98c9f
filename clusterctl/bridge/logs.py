"""Reads a trainer's output, and writes the metrics.jsonl and samples.jsonl of the built-in trainer."""

import contextlib
import json
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clusterctl.bridge import hooks
from clusterctl.rewards import adapters
from clusterctl.runner import protocol
from clusterctl.trainer import records

Row = dict[str, Any]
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


def openrlhf_ppo(line: str) -> Row | None:
    found = re.search(
        r"(?:Global step|Eval at step|Evaluation completed .* global_step) (\d+)[:,].*?(\{.*)", line
    )
    return found and _row(
        found[1], re.findall(rf"'([^']+)': {_NUMBER}", found[2]), OPENRLHF_NAMES, "openrlhf"
    )


def verl(line: str, max_new_tokens: int = 0) -> Row | None:
    if not (found := re.search(r"\bstep:(\d+)( - .*)", line)):
        return None
    row = _row(found[1], re.findall(rf" - ([^:]+):{_NUMBER}", found[2]), VERL_NAMES, "verl")
    if (row.get("verl/response_length/max") or max_new_tokens) < max_new_tokens:
        row["response/cut_off"] = 0.0  # verl counts those that are as long as the step's longest
    return row


def openrlhf_sft(line: str) -> Row | None:
    """It reports only on progress bars, so the steps are those that our hook prints."""
    if found := re.search(rf"Eval stage of steps (\d+): 100%.*gpt_loss={_NUMBER}", line):
        return {"step": int(found[1]), "eval/loss": _finite(float(found[2]))}
    if found := re.search(rf"{hooks.STEP}(\d+)( .*)", line):
        values = re.findall(rf" (\S+)={_NUMBER}", found[2])
        return {"step": int(found[1])} | {name: _finite(float(text)) for name, text in values}
    return None


class Samples:
    """What the reward's adapter prints. It knows no steps, so a sample waits for the next line with one."""

    LATE_SECONDS = 2  # Ray forwards each process's output on its own, so an evaluation's may trail its line

    def __init__(self, file: Path) -> None:
        self._file, self._begun = file, False
        self._waiting: dict[str, dict[str, Row]] = {"train": {}, "eval": {}}  # by prompt
        self._evaluated = (0, -math.inf)  # the step, and when

    def take(self, line: str) -> None:
        with contextlib.suppress(ValueError):  # Ray cut the line, or added how often it was repeated
            sample = json.loads(line.partition(adapters.SAMPLE)[2])
            self._waiting[sample["split"]].setdefault(sample["prompt"], sample)
        step, when = self._evaluated
        if time.monotonic() < when + self.LATE_SECONDS:
            self._write("eval", step)

    def close(self, row: Row) -> None:
        if "time/step" in row:
            self._write("train", row["step"], records.TRAIN_SAMPLES)
        if "eval/reward" in row:
            self._evaluated = (row["step"], time.monotonic())
            self._write("eval", row["step"])

    def _write(self, split: str, step: int, most: int | None = None) -> None:
        if samples := [{"step": step} | sample for sample in self._waiting[split].values()][:most]:
            if not self._begun:  # an earlier attempt may have come further
                records.cut_back(self._file, step if split == "eval" and step else step - 1)
            self._begun, self._waiting[split] = True, {}
            records.append(self._file, samples)


class Metrics:
    """One line for each step. An evaluation joins its step's line, and a resume cuts the later ones off."""

    def __init__(
        self, file: Path, read: Callable[[str], Row | None], steps: int | None, cut_off: float = 1
    ) -> None:
        self._file, self._read, self._steps = file, read, steps
        self._cut_off = cut_off  # the share of responses above which it warns, once
        self._last: Row = {}
        self._before: Row = {}
        self.samples = Samples(file.with_name(protocol.SAMPLES))

    @property
    def step(self) -> int:
        """The last that this attempt has taken; 0 before its first."""
        return int(self._last.get("step", 0))

    def take(self, line: str) -> None:
        row = self._read(_COLOUR.sub("", line))
        if not row:
            return
        if "time/step" not in row and row["step"] < self.step:  # it ran beside a later step
            row["step"] = self.step
        self.samples.close(row)
        if row["step"] == 0:  # verl evaluates once before it trains
            self._before = {"initial/reward": row["eval/reward"]} if "eval/reward" in row else {}
            return
        if "time/step" not in row:
            if row["step"] != self._last.get("step"):
                return
            row = self._last | row
        if row["step"] != self._last.get("step", -1) + 1:
            records.cut_back(self._file, row["step"] - 1)
        defaults = ({"steps": self._steps} if self._steps else {}) | ({} if "loss" in row else {"kl": None})
        self._last, self._before = {"step": row["step"]} | defaults | self._before | row, {}
        records.append(self._file, [self._last])
        if (share := row.get("response/cut_off") or 0) > self._cut_off:
            self._cut_off = 1
            records.warn(
                f"{share:.0%} of step {row['step']}'s responses were cut off; see rollout.max_new_tokens"
            )


def _row(step: str, pairs: list[tuple[str, str]], names: dict[str, str], trainer: str) -> Row:
    return {"step": int(step)} | {
        names.get(key, f"{trainer}/{key}"): _finite(float(text)) for key, text in pairs
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
