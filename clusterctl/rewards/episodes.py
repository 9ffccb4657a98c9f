"""Scores an agent's episodes: by its `get_reward`, by [reward], or as in TRL by the sum of both."""

from collections.abc import Sequence
from dataclasses import replace

from clusterctl.agents.environments import Environments
from clusterctl.agents.episode import Transcript
from clusterctl.chat.messages import Messages
from clusterctl.config.ppo import Data, PpoJob
from clusterctl.data.prompts import Prompt
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import completion_of, grade, results
from clusterctl.rewards.arguments import OURS
from clusterctl.rewards.base import Completion, Grade, Scorer


def start_environments(job: PpoJob) -> Environments:
    assert job.agent
    environments = Environments(job.agent, bool(job.working_dir))
    if not environments.description.get_reward and not job.reward and job.task == "ppo":
        environments.close()
        raise BadInput(f"{environments.name} has no get_reward, and the job has no [reward]; add either")
    return environments


def episode_completion(
    prompt: Prompt,
    conversation: Transcript,
    data: Data,
    raw_response: str,
    tokens: list[int],
    progress: dict[str, int],
) -> Completion:
    """[reward] reads the last turn as the response."""
    finished = conversation.finished
    return replace(
        completion_of(prompt, conversation.answer, data, raw_response, tokens, progress, finished),
        prompt="\n\n".join(message["content"] for message in _without_job_system(conversation.opening, data)),
        messages=_without_job_system(conversation.opening, data),
        conversation=conversation.opening,
        turns=conversation.messages,
        environment=conversation.state,
        ending=conversation.ending,
    )


def _without_job_system(messages: Messages, data: Data) -> Messages:
    """A reward gets the prompt as the data has it."""
    return messages[1:] if messages[0] == {"role": "system", "content": data.system} else messages


def grade_episodes(
    environments: Environments,
    scorer: Scorer | None,
    conversations: Sequence[Transcript],
    completions: Sequence[Completion],
) -> list[Grade]:
    if not environments.description.get_reward:
        return grade(scorer, completions)
    own = [results.grades(one.reward, {}, 1, OURS)[0] for one in conversations]
    for one, completion in zip(own, completions, strict=True):
        if one.error:
            raise Error(f"{environments.name}.get_reward {one.error}\n{completion.sample}")
    if not scorer:
        return own
    return [*map(_sum, own, grade(scorer, completions))]


def _sum(own: Grade, other: Grade) -> Grade:
    """As in TRL, one that has no verdict adds nothing."""
    totals = [one.total for one in (own, other) if one.total is not None]
    parts = {} if own.total is None else {"environment": own.total}
    return Grade(sum(totals) if totals else None, parts | own.parts | other.parts, other.error)
