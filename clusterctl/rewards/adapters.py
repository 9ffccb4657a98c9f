"""A job's [reward] in the shapes that OpenRLHF and verl call."""

import json
import os
import queue
import re
import sys
from typing import Any

from clusterctl.config.ppo import Reward
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, load_scorer

FAILED = "clusterctl: the reward failed: "  # both trainers would log the error and go on; the bridge does not
SAMPLE = "clusterctl: a sample: "  # the bridge moves these lines from the log to samples.jsonl


class Adapter:
    """Both trainers call from many threads. A scorer serves one at a time, so there are `reward.workers`."""

    def __init__(self, reward: dict[str, Any], special_tokens: list[str]) -> None:
        self._reward = Reward.model_validate(reward | {"workers": 1})
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len)[::-1])) or "$^")
        self._idle: queue.LifoQueue[Scorer | None] = queue.LifoQueue()
        for _ in range(reward["workers"]):
            self._idle.put(None)

    def openrlhf(self, queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, float]:
        """It passes one sample at a time. A query is the prompt and the response, with special tokens."""
        [query], [prompt], [label] = queries, prompts, labels
        response = query[len(os.path.commonprefix([query, prompt])) :]  # noqa: RUF071
        return {"rewards": self._score(label, self._special.sub("", response))}

    def verl(self, solution_str: str, extra_info: dict[str, Any], **_: Any) -> float:
        return self._score(extra_info["label"], solution_str)

    def _score(self, label: str, response: str) -> float:
        """A label is the prompt before its template, the answer, and the split if it is one to be shown."""
        prompt, answer, split = json.loads(label)
        scorer = self._idle.get()
        try:
            scorer = scorer or load_scorer(self._reward)
            [reward] = scorer.score([prompt], [response], [answer])
        except Error as error:
            print(FAILED + json.dumps(str(error)), flush=True)
            raise
        finally:
            self._idle.put(scorer)
        if split:
            sample = {"split": split, "prompt": prompt, "response": response, "reward": reward}
            sys.stdout.write(f"{SAMPLE}{json.dumps(sample)}\n")  # in one piece, among many threads
            sys.stdout.flush()
        return reward
