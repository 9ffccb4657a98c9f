"""What a rollout source gives to an objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from clusterctl.common.runfolder.records import Metrics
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
    sampler: int = 0  # the engine that sampled all of it, or the learner where those sample


def summarize(trajectories: Sequence[Trajectory], dropped: Sequence[Trajectory] = ()) -> Metrics:
    """The rewards include the dropped trajectories, or a refill would hide how the policy does."""
    grades = [trajectory.reward() for trajectory in [*trajectories, *dropped]]
    groups: dict[int, list[float]] = {}
    for trajectory in [*trajectories, *dropped]:
        score = trajectory.reward().total
        groups.setdefault(trajectory.group, []).extend([] if score is None else [score])
    scores = [score for group in groups.values() for score in group]
    lengths = [len(trajectory.places) for trajectory in trajectories]
    metrics: Metrics = {}
    if scores:
        metrics["reward/mean"] = fmean(scores)
        metrics["reward/std"] = pstdev(scores)
        metrics["reward/min"] = min(scores)
        metrics["reward/max"] = max(scores)
    failed = sum(grade.error is not None for grade in grades)
    if failed:
        metrics["reward/failed"] = failed / len(grades)
    if len(scores) < len(grades):
        metrics["reward/unscored"] = 1 - len(scores) / len(grades)
    metrics |= {
        "response/tokens": sum(lengths),
        "response/length": fmean(lengths),
        "response/longest": max(lengths),
        "response/cut_off": fmean(not trajectory.finished for trajectory in trajectories),
    }
    if len(groups) < len(grades):
        metrics["reward/no_signal"] = fmean(len(set(group)) < 2 for group in groups.values())
    return metrics


def sampler_shares(trajectories: Sequence[Trajectory], samplers: int) -> Metrics:
    """Returns each sampler's share of the sampled tokens, if there are several."""
    tokens = [0] * samplers
    for trajectory in trajectories:
        tokens[trajectory.sampler] += len(trajectory.places)
    return {f"rollout/share/{at}": count / sum(tokens) for at, count in enumerate(tokens) if samplers > 1}
