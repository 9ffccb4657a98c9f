"""Fills in the limits of length that a job leaves out. They depend on the model's context."""

from typing import Any, TypeVar

from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.common.config.training import USUAL_RESPONSE
from clusterctl.errors import BadInput

JobT = TypeVar("JobT", bound=TrainJob)

THINKING_RESPONSE = 8192  # in 512 tokens, a model that thinks seldom reaches its answer
LONGEST_EPISODE = 32768  # an engine keeps room for one whole episode
OBSERVATION_SHARE = 8  # an observation may take an eighth of its episode
LEAST_OBSERVATION = 8
NO_LIMIT = 10**9  # the context of a model with no positions, such as Mamba
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


def context_length(config: dict[str, Any]) -> int | None:
    """Returns how many tokens a model reads, by its config.json, or None if that does not say."""
    config = config | (config.get("text_config") or {})
    for key in _CONTEXT_KEYS:
        length = config.get(key)
        if isinstance(length, int) and length > 0:
            return length
    return None


def with_limits(job: JobT, context: int | None, thinks: bool) -> JobT:
    """Returns a copy of the job with a number for each limit of length.

    `context` is how many tokens the model reads, and `thinks` is whether it reasons before it answers.
    """
    job = job.model_copy()
    context = context or NO_LIMIT
    if job.kind.samples:
        _fill_in_sampling_limits(job.sampling, context, thinks)
    else:
        job.fill_in("data", max_tokens=context)
    return job


def _fill_in_sampling_limits(job: SamplingJob, context: int, thinks: bool) -> None:
    agent = job.agent
    if agent:
        if agent.max_tokens and agent.max_tokens > context:
            raise BadInput(
                f"an episode may have {agent.max_tokens} tokens, but the model reads {context}; "
                "lower agent.max_tokens"
            )
        context = agent.max_tokens or min(context, LONGEST_EPISODE)
        observation = max(LEAST_OBSERVATION, context // OBSERVATION_SHARE)
        job.fill_in("agent", max_tokens=context, max_observation_tokens=observation)

    usual_response = THINKING_RESPONSE if thinks else USUAL_RESPONSE
    response = job.rollout.max_new_tokens or min(usual_response, context // 2)
    prompt_room = context - (1 if agent else response)  # an episode's last turn gets what is left
    if prompt_room < 1:
        raise BadInput(f"rollout.max_new_tokens is {response}, but the model reads {context}; lower it")
    if job.algorithm.overlong_tokens > response:
        raise BadInput(
            f"algorithm.overlong_tokens is {job.algorithm.overlong_tokens}, but a response has at most "
            f"{response} tokens; lower it, or set rollout.max_new_tokens"
        )

    job.fill_in("data", max_prompt_tokens=prompt_room)
    job.fill_in("rollout", max_new_tokens=response)
