"""Reward rules, and the scorers that run a rule, a function, a model or an HTTP service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clusterctl.common.runfolder.records import warn
from clusterctl.rewards.base import Completion, FunctionContext, Grade, Scorer
from clusterctl.rewards.maths import math_reward

if TYPE_CHECKING:
    from clusterctl.common.config.data import Data
    from clusterctl.common.config.reward import Reward
    from clusterctl.common.data.prompts import Prompt

__all__ = ["Scorer", "load_scorer", "math_reward"]


def load_scorer(reward: Reward, gpu: bool = True, context: FunctionContext | None = None) -> Scorer:
    """Returns the scorer for a job's [reward]. Each kind's libraries are imported only if it is used.

    A reward model takes a GPU if it sees one, so a caller that holds no GPU passes `gpu=False`.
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
    """Scores the completions, and warns of any failure that `reward.on_error` has covered.

    With no scorer, as in an evaluation without [reward], no completion has a verdict.
    """
    if scorer is None:
        return [Grade(None)] * len(completions)

    grades = scorer.grade(completions)
    failed = [one for one in grades if one.error is not None]
    if failed:
        first = failed[0]
        cause = " ".join(str(first.error).split())
        warn(f"{len(failed)} of {len(grades)} rewards failed, and count as {first.fallback:g}: {cause}")
    return grades


def context_of(data: Data, prompts: Sequence[Prompt], working_dir: str | None) -> FunctionContext:
    """Returns what decides how a reward function is called on these prompts."""
    columns: dict[str, Any] = {}  # a dict keeps the order in which the columns first appear
    for prompt in prompts:
        columns.update(prompt.conversation.row)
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
    """Returns the completion that a scorer reads for one response to a prompt."""
    conversation = prompt.conversation
    answer_cell = _cell(conversation.row, data.answer)
    if answer_cell is None:
        answer_cell = conversation.answer

    ground_truth = None
    if data.answer == "answer":  # the default; a job that names a column means that one
        ground_truth = _cell(conversation.row, "ground_truth")
        if ground_truth is None:
            ground_truth = _cell(conversation.row, "reward_model.ground_truth")

    return Completion(
        prompt=conversation.text,
        response=response,
        answer=conversation.answer,
        row=conversation.row,
        answer_cell=answer_cell,
        ground_truth=ground_truth,
        messages=conversation.chat,
        conversation=conversation.messages,
        rendered=prompt.rendered,
        raw_response=raw_response,
        tokens=list(tokens),
        progress=progress,
        finished=finished,
    )


def _cell(row: dict[str, Any], column: str) -> Any:
    """Returns a row's value in a column, or None if it is missing or blank."""
    from clusterctl.common.data import cells

    value = cells.find(row, column)
    return None if cells.is_blank(value) else value
