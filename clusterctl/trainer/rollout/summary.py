"""The metrics that describe a step's episodes: their rewards, their lengths and who sampled them."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.rollout.episode import Episode, group_members


def summarize(episodes: Sequence[Episode], dropped: Sequence[Episode] = ()) -> Metrics:
    """Returns the metrics of rewards and lengths.

    The rewards include those of the dropped episodes, or a refill would hide how well the policy does.
    """
    everything = [*episodes, *dropped]
    metrics = _reward_metrics(everything)

    lengths = [episode.length for episode in episodes]
    metrics["response/tokens"] = sum(lengths)
    metrics["response/length"] = fmean(lengths)
    metrics["response/longest"] = max(lengths)
    metrics["response/cut_off"] = fmean(not episode.finished for episode in episodes)

    groups = group_members(everything)
    if len(groups) < len(everything):
        totals = [episode.reward().total for episode in everything]
        without_signal = [has_no_signal([totals[index] for index in members]) for members in groups]
        metrics["reward/no_signal"] = fmean(without_signal)
    return metrics


def has_no_signal(totals: list[float | None]) -> bool:
    """True if a group has no two different rewards, so that none of its episodes gets an advantage."""
    return len(set(totals) - {None}) < 2


def _reward_metrics(episodes: list[Episode]) -> Metrics:
    grades = [episode.reward() for episode in episodes]
    scores = [grade.total for grade in grades if grade.total is not None]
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
    return metrics


def sampler_shares(episodes: Sequence[Episode], samplers: int) -> Metrics:
    """Returns each sampler's share of the sampled tokens, if there are several samplers."""
    if samplers < 2:
        return {}
    tokens = [0] * samplers
    for episode in episodes:
        tokens[episode.sampler] += episode.length
    return {f"rollout/share/{sampler}": count / sum(tokens) for sampler, count in enumerate(tokens)}
