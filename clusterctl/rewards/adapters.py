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
CUT_OFF_SHARE = 0.98  # of the limit of tokens, from which a response with no end token counts as cut off


class Adapter:
    """Scores for OpenRLHF or verl, with a pool of `reward.workers` scorers.

    Both trainers call from many threads, and a scorer serves one thread at a time.
    """

    def __init__(
        self,
        reward: dict[str, Any],
        special_tokens: list[str],
        context: dict[str, Any] | None = None,
        tokenizer: Path | None = None,
        longest_response: int | None = None,
        step: int | None = None,
    ) -> None:
        """`longest_response` is in tokens, and `step` is the number of responses in one training step."""
        self._longest_response = longest_response
        self._most_failures = MOST_FAILED_STEPS * step if step else None
        self._failures_in_a_row = 0
        self._context = FunctionContext(**(context or {}))
        self._reward = Reward.model_validate(reward | {"workers": 1})

        self._tokenizer = None
        if tokenizer and tokenizer.exists():
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(tokenizer))

        longest_first = sorted(special_tokens, key=len, reverse=True)
        any_special = "|".join(map(re.escape, longest_first))
        self._special = re.compile(any_special or "$^")

        self._idle: queue.LifoQueue[Scorer | None] = queue.LifoQueue()
        for _ in range(reward["workers"]):
            self._idle.put(None)  # a scorer is loaded when it is first needed

    def openrlhf(self, queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, float]:
        """Scores the one sample that OpenRLHF passes. A query is prompt and response, with special tokens."""
        [query] = queries
        [prompt] = prompts
        [label] = labels
        prompt_length = len(os.path.commonprefix([query, prompt]))  # noqa: RUF071
        raw_response = query[prompt_length:]
        response = self._special.sub("", raw_response)
        return {"rewards": self._score(label, response, raw_response)}

    def verl(self, solution_str: str, extra_info: dict[str, Any], **_: Any) -> float:
        """Scores the one response that verl passes."""
        return self._score(extra_info["label"], solution_str, solution_str)

    def _score(self, label: str, response: str, raw_response: str) -> float:
        """Returns a response's reward, and prints the lines from which the bridge makes its records.

        `label` is the JSON that the bridge wrote for the row: the prompt, the answer, the split if the sample
        is to be recorded, further fields of a `Completion`, and whether the row is a training row.
        """
        prompt, answer, split, fields, is_training = json.loads(label)
        opening = fields.pop("opening", "")  # the start of the reply, if the chat template wrote that
        if not response.lstrip().startswith(opening.strip()):
            response = opening + response
        tokens = self._tokenizer.encode(raw_response, add_special_tokens=False).ids if self._tokenizer else []
        finished = self._is_finished(raw_response, tokens)
        completion = Completion(
            prompt, response, answer, raw_response=raw_response, tokens=tokens, finished=finished, **fields
        )

        scorer = self._idle.get()
        try:
            if scorer is None:
                scorer = load_scorer(self._reward, context=self._context)
            [result] = grade(scorer, [completion])
            total = self._total(result, completion)
        except Error as error:
            print(FAILED + json.dumps(str(error)), flush=True)
            raise
        finally:
            self._idle.put(scorer)

        if is_training and (result.parts or result.error):
            _print(GRADE, {"parts": result.parts, "error": "failed" if result.error else None})
        if split:
            _print(SAMPLE, {"split": split} | sample_record(completion, result))
        return total

    def _is_finished(self, raw_response: str, tokens: list[int]) -> bool:
        """Guesses whether a response ended by itself, since neither trainer says why it ended.

        Its text, encoded again, may have a token or two less than were sampled.
        """
        if not self._longest_response or len(tokens) < self._longest_response * CUT_OFF_SHARE:
            return True
        return bool(self._special.search(raw_response))

    def _total(self, result: Grade, completion: Completion) -> float:
        """Returns the number to give the trainer.

        Raises Error if the reward keeps failing, or if it has no verdict and nothing may stand in for one.
        """
        total = self._reward.fallback if result.total is None else result.total
        if total is None:
            raise Error(
                "the reward returned None, and only the built-in trainer can leave a response out; return a "
                f'number, put one in reward.on_error, or set engine = "builtin"\n{completion.sample}'
            )

        if result.error or result.total is None:
            self._failures_in_a_row += 1
        else:
            self._failures_in_a_row = 0
        if self._most_failures and self._failures_in_a_row >= self._most_failures:
            cause = result.error or "None"
            raise Error(f"the reward gave no score {self._failures_in_a_row} times in a row: {cause}")
        return total


def _print(marker: str, record: dict[str, Any]) -> None:
    """Prints a marked line in one write, since other threads print too."""
    print(f"{marker}{json.dumps(record)}\n", end="", flush=True)
