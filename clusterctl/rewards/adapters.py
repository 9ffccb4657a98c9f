"""Offers a job's [reward] through the function signatures that OpenRLHF and verl call."""

import json
import os
import queue
import re
from pathlib import Path
from typing import Any

from clusterctl.common.config.reward import Reward
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, grade, load_scorer
from clusterctl.rewards.base import MOST_FAILED_STEPS, Completion, FunctionContext, Grade, sample_record

# Protocol, not to be reworded: the bridge looks for these three markers in the trainer's output.
FAILED = "clusterctl: the reward failed: "  # both trainers would log the error and go on; the bridge does not
SAMPLE = "clusterctl: a sample: "  # the bridge moves these lines from the log to samples.jsonl
GRADE = "clusterctl: a grade: "  # and makes metrics of these
CUT_OFF_SHARE = 0.98


class Adapter:
    """A pool of `reward.workers` scorers. Both trainers call from many threads, and a scorer serves one."""

    def __init__(
        self,
        reward: dict[str, Any],
        special_tokens: list[str],
        context: dict[str, Any] | None = None,
        tokenizer: Path | None = None,
        longest_response: int | None = None,
        step: int | None = None,
    ) -> None:
        """`longest_response` is in tokens, and `step` is the number of responses in one."""
        self._longest_response = longest_response
        self._most_failures = step and MOST_FAILED_STEPS * step
        self._failures = 0  # in a row
        self._context = FunctionContext(**context or {})
        self._tokenizer = None
        if tokenizer and tokenizer.exists():
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._reward = Reward.model_validate(reward | {"workers": 1})
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len)[::-1])) or "$^")
        self._idle: queue.LifoQueue[Scorer | None] = queue.LifoQueue()
        for _ in range(reward["workers"]):
            self._idle.put(None)

    def openrlhf(self, queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, float]:
        """OpenRLHF passes one sample at a time. A query is prompt and response, with special tokens."""
        [query], [prompt], [label] = queries, prompts, labels
        response = query[len(os.path.commonprefix([query, prompt])) :]  # noqa: RUF071
        return {"rewards": self._score(label, self._special.sub("", response), response)}

    def verl(self, solution_str: str, extra_info: dict[str, Any], **_: Any) -> float:
        return self._score(extra_info["label"], solution_str, solution_str)

    def _score(self, label: str, response: str, raw: str) -> float:
        """`label` holds the prompt, the answer, a recorded sample's split, and fields of a Completion."""
        prompt, answer, split, fields, trains = json.loads(label)
        tokens = self._tokenizer.encode(raw, add_special_tokens=False).ids if self._tokenizer else []
        # Neither trainer says why a response ended. Its text, encoded again, may have a token or two less.
        is_long = bool(self._longest_response and len(tokens) >= self._longest_response * CUT_OFF_SHARE)
        finished = not is_long or bool(self._special.search(raw))
        opening = fields.pop("opening", "")
        response = response if response.lstrip().startswith(opening.strip()) else opening + response
        completion = Completion(
            prompt, response, answer, raw_response=raw, tokens=tokens, finished=finished, **fields
        )
        scorer = self._idle.get()
        try:
            scorer = scorer or load_scorer(self._reward, context=self._context)
            [paid] = grade(scorer, [completion])
            total = self._total(paid, completion)
        except Error as error:
            print(FAILED + json.dumps(str(error)), flush=True)
            raise
        finally:
            self._idle.put(scorer)
        if trains and (paid.parts or paid.error):
            _print(GRADE, {"parts": paid.parts, "error": paid.error and "failed"})
        if split:
            _print(SAMPLE, {"split": split} | sample_record(completion, paid))
        return total

    def _total(self, paid: Grade, completion: Completion) -> float:
        """Raises Error if the reward keeps failing, or has no verdict and nothing may stand in for it."""
        total = self._reward.fallback if paid.total is None else paid.total
        if total is None:
            raise Error(
                "the reward returned None, and only the built-in trainer can leave a response out; return a "
                f'number, put one in reward.on_error, or set engine = "builtin"\n{completion.sample}'
            )
        self._failures = self._failures + 1 if paid.error or paid.total is None else 0
        if self._most_failures and self._failures >= self._most_failures:
            raise Error(f"the reward gave no score {self._failures} times in a row: {paid.error or 'None'}")
        return total


def _print(mark: str, record: dict[str, Any]) -> None:
    print(f"{mark}{json.dumps(record)}\n", end="", flush=True)  # one write, as other threads print
