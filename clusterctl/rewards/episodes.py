"""Scores an agent's episodes: by its `get_reward`, by [reward], or as in TRL by the sum of both."""

from collections.abc import Sequence
from dataclasses import replace

from clusterctl.agents.environments import Environments
from clusterctl.agents.episode import Conversation
from clusterctl.config.ppo import Data, PpoJob
from clusterctl.data.prompts import Prompt
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import completion_of, grade, results
from clusterctl.rewards.arguments import OURS
from clusterctl.rewards.base import Completion, Grade, Scorer


def start_environments(job: PpoJob) -> Environments:
    assert job.agent
    environments = Environments(job.agent, bool(job.working_dir))
    if not environments.description.get_reward and not job.reward:
        environments.close()
        raise BadInput(f"{environments.name} has no get_reward, and the job has no [reward]; add either")
    return environments


def episode_completion(
    prompt: Prompt,
    conversation: Conversation,
    data: Data,
    raw_response: str,
    tokens: list[int],
    progress: dict[str, int],
) -> Completion:
    """[reward] reads the last turn as the response."""
    completion = completion_of(prompt, conversation.answer, data, raw_response, tokens, progress)
    text = "\n\n".join(message["content"] for message in conversation.opening)
    more = {"turns": conversation.messages, "environment": conversation.state, "ending": conversation.ending}
    return replace(completion, prompt=text, messages=conversation.opening, **more)  # type: ignore[arg-type]


def grade_episodes(
    environments: Environments,
    scorer: Scorer | None,
    conversations: Sequence[Conversation],
    completions: Sequence[Completion],
) -> list[Grade]:
    if not environments.description.get_reward:
        assert scorer
        return grade(scorer, completions)
    own = [results.grades(one.reward, {}, 1, OURS)[0] for one in conversations]
    for one, completion in zip(own, completions, strict=True):
        if one.error:
            raise Error(f"{environments.name}.get_reward {one.error}\n{completion.sample}")
    if not scorer:
        return own
    return [
        Grade(one.total + other.total, {"environment": one.total} | one.parts | other.parts, other.error)
        for one, other in zip(own, grade(scorer, completions), strict=True)
    ]
