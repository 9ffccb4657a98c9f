"""Reward rules, and the scorers that run a rule, a function, a model or an HTTP service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clusterctl.rewards.base import Completion, FunctionContext, Grade, Scorer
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


def grade(scorer: Scorer | None, completions: Sequence[Completion]) -> list[Grade]:
    """Score with any scorer, or leave unscored. A failure that `reward.on_error` covers is warned of."""
    if scorer is None:
        return [Grade(None)] * len(completions)
    grades = scorer.grade(completions)
    failed = [one for one in grades if one.error is not None]
    if failed:
        cause = " ".join(str(failed[0].error).split())
        warn(f"{len(failed)} of {len(grades)} rewards failed, and count as {failed[0].total:g}: {cause}")
    return grades


def context_of(data: Data, prompts: Sequence[Prompt], working_dir: str | None) -> FunctionContext:
    columns = dict.fromkeys(column for prompt in prompts for column in prompt.conversation.row)
    return FunctionContext(list(columns), data.prompt, data.answer, bool(working_dir))


def completion_of(
    prompt: Prompt,
    response: str,
    data: Data,
    raw_response: str = "",
    tokens: Sequence[int] = (),
    progress: dict[str, int] | None = None,
    finished: bool = True,
) -> Completion:
    from clusterctl.data import cells

    conversation = prompt.conversation

    def cell(column: str) -> Any:
        return None if cells.is_blank(found := cells.find(conversation.row, column)) else found

    truths = [] if data.answer != "answer" else [cell("ground_truth"), cell("reward_model.ground_truth")]
    return Completion(
        prompt=conversation.text,
        response=response,
        answer=conversation.answer,
        row=conversation.row,
        answer_cell=conversation.answer if cell(data.answer) is None else cell(data.answer),
        ground_truth=next((truth for truth in truths if truth is not None), None),
        messages=conversation.chat,
        conversation=conversation.messages,
        rendered=prompt.rendered,
        raw_response=raw_response,
        tokens=list(tokens),
        progress=progress,
        finished=finished,
    )
