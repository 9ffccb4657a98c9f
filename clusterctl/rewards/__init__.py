"""Reward rules, and the scorers that run a rule, a function, a model or an HTTP service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clusterctl.rewards.base import Completion, FunctionContext, Grade, Grader, Scorer
from clusterctl.rewards.maths import math_reward
from clusterctl.runfolder.records import warn

if TYPE_CHECKING:
    from clusterctl.config.ppo import Data, Reward
    from clusterctl.data.prompts import Prompt

__all__ = ["Scorer", "load_scorer", "math_reward"]


def load_scorer(reward: Reward, gpu: bool = True, context: FunctionContext | None = None) -> Scorer:
    """Make the scorer for a job's [reward]. Each kind's libraries are imported only if it is used.

    A reward model takes a GPU if it sees one, so a caller that holds none passes `gpu=False`.
    """
    if reward.model is not None:
        from clusterctl.rewards.model import ModelScorer

        return ModelScorer(reward.model, gpu)
    if reward.url is not None:
        from clusterctl.rewards.service import ServiceScorer

        return ServiceScorer(reward.url, reward.timeout, reward.retries, reward.workers, reward.fallback)

    from clusterctl.rewards.function import FunctionScorer, RuleScorer

    if reward.function is not None:
        return FunctionScorer(reward.function, reward.timeout, reward.workers, reward.fallback, context)
    return RuleScorer(reward.timeout, reward.workers)


def grade(scorer: Scorer, completions: Sequence[Completion]) -> list[Grade]:
    """Score with any scorer. A failure that `reward.on_error` covers is warned of."""
    if not isinstance(scorer, Grader):
        prompts, responses = [one.prompt for one in completions], [one.response for one in completions]
        return [*map(Grade, scorer.score(prompts, responses, [one.answer for one in completions]))]
    grades = scorer.grade(completions)
    if failed := [one for one in grades if one.error is not None]:
        cause = " ".join(str(failed[0].error).split())
        warn(f"{len(failed)} of {len(grades)} rewards failed, and count as {failed[0].total:g}: {cause}")
    return grades


def context_of(data: Data, prompts: Sequence[Prompt], working_dir: str | None) -> FunctionContext:
    columns = dict.fromkeys(column for prompt in prompts for column in prompt.row)
    return FunctionContext(list(columns), data.prompt, data.answer, bool(working_dir))


def completion_of(
    prompt: Prompt,
    response: str,
    data: Data,
    raw_response: str = "",
    tokens: Sequence[int] = (),
    progress: dict[str, int] | None = None,
) -> Completion:
    from clusterctl.data import cells

    def cell(column: str) -> Any:
        return None if cells.is_blank(found := cells.find(prompt.row, column)) else found

    truths = [] if data.answer != "answer" else [cell("ground_truth"), cell("reward_model.ground_truth")]
    truth = next((truth for truth in truths if truth is not None), None)
    of_row = prompt.row, cell(data.answer), truth, prompt.messages, prompt.rendered
    return Completion(prompt.text, response, prompt.answer, *of_row, raw_response, list(tokens), progress)
