"""Turns an agent's episodes into completions, and makes the scorer that includes its environment's reward."""

from collections.abc import Sequence
from dataclasses import replace

from clusterctl.agents.environments import Environments
from clusterctl.agents.episode import Transcript
from clusterctl.common.chat.messages import Messages
from clusterctl.common.config.data import Data
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.data.prompts import Prompt
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import completion_of, results
from clusterctl.rewards.base import Completion, Grade, Scorer
from clusterctl.rewards.sums import SumScorer, Term


class EnvironmentScorer:
    """Scores each episode with what its environment's `get_reward` returned when the episode ended."""

    def __init__(self, class_name: str) -> None:
        self.class_name = class_name

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        grades = []
        for completion in completions:
            grade = completion.environment_grade
            assert grade is not None, "only an episode's completion has a reward from an environment"
            if grade.error:
                raise Error(f"{self.class_name}.get_reward {grade.error}\n{completion.sample}")
            grades.append(grade)
        return grades

    def close(self) -> None:
        """Does nothing, since the environments' processes belong to whoever started them."""


def start_environments(job: SamplingJob) -> Environments:
    """Starts the processes of the job's agent. Raises BadInput if training would have no reward."""
    assert job.agent
    environments = Environments(job.agent, bool(job.working_dir))
    if not environments.description.get_reward and not job.reward and job.kind.needs_reward:
        environments.close()
        raise BadInput(f"{environments.name} has no get_reward, and the job has no [reward]; add either")
    return environments


def episode_scorer(environments: Environments, reward_scorer: Scorer | None) -> Scorer | None:
    """Returns the scorer of an agent's episodes: its `get_reward`, [reward], or as in TRL their sum."""
    if not environments.description.get_reward:
        return reward_scorer
    environment_scorer = EnvironmentScorer(environments.name)
    if reward_scorer is None:
        return environment_scorer
    return SumScorer([Term(environment_scorer, part="environment"), Term(reward_scorer)])


def episode_completion(
    prompt: Prompt,
    conversation: Transcript,
    data: Data,
    raw_response: str,
    tokens: list[int],
    progress: dict[str, int],
) -> Completion:
    """Returns the completion of an episode that has ended. Its response is the agent's last turn."""
    last_turn = completion_of(
        prompt, conversation.answer, data, raw_response, tokens, progress, conversation.finished
    )
    messages = _without_job_system(conversation.opening, data)
    return replace(
        last_turn,
        prompt="\n\n".join(message["content"] for message in messages),
        messages=messages,
        conversation=conversation.opening,
        turns=conversation.messages,
        environment=conversation.state,
        environment_grade=results.grade_of(conversation.reward),
        ending=conversation.ending,
    )


def _without_job_system(messages: Messages, data: Data) -> Messages:
    """Removes the message that `data.system` added, so that a reward gets the prompt as the data has it."""
    if messages[0] == {"role": "system", "content": data.system}:
        return messages[1:]
    return messages
