"""What a rollout source gives to an objective."""

from collections.abc import Callable
from dataclasses import dataclass

from clusterctl.rewards.base import Grade


@dataclass(frozen=True)
class Trajectory:
    """One episode, as token ids. Only the sampled tokens count in a loss or a metric."""

    tokens: list[int]  # from the start of the prompt to the last sampled token
    places: list[int]  # the indices in `tokens` of the sampled tokens
    logprobs: list[float]  # the sampler's, for each sampled token
    versions: list[int]  # for each sampled token, how many training steps the sampler's weights had taken
    group: int  # the trajectories of one prompt share this number, and are neighbours in a step's list
    finished: bool  # it ended with a stop token or a stop string, and was not cut off
    reward: Callable[[], Grade]  # the first call scores the step, so other work can overlap it
