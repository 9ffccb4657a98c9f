"""The scores of an evaluation, with their standard errors. docs/guides/evaluate.md defines them."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.rewards.rightness import rightness, with_verdicts
from clusterctl.trainer.rollout.episode import Episode, group_members

SetScores = dict[str, Any]  # one set's entry in scores.json


def score_set(episodes: list[Episode], samples: int) -> SetScores:
    """A prompt's samples are not independent, so each mean and its error are taken over prompts."""
    grades = with_verdicts([episode.reward() for episode in episodes])
    groups = group_members(episodes)

    def by_prompt(values: list[float | None], combine: Any = fmean) -> list[float]:
        combined = []
        for members in groups:
            known = [values[index] for index in members if values[index] is not None]
            if known:
                combined.append(combine(known))
        return combined

    totals = {"reward": by_prompt([grade.total for grade in grades])}
    right = rightness(grades)
    if right:
        totals[f"pass@{samples}"] = by_prompt(right, max)
    names = dict.fromkeys(name for grade in grades for name in grade.parts)
    parts = {name: by_prompt([grade.parts.get(name) for grade in grades]) for name in names}

    def each(statistic: Callable[[list[float]], float | None]) -> SetScores:
        found = {name: statistic(values) for name, values in totals.items() if values}
        return found | {"parts": {name: statistic(values) for name, values in parts.items()}}

    return {
        "prompts": len(groups),
        "samples": samples,
        "length": fmean(episode.length for episode in episodes),
        "cut_off": fmean(not episode.finished for episode in episodes),
        "errors": fmean(grade.error is not None for grade in grades),
        "unscored": fmean(grade.total is None for grade in grades),
        **each(fmean),
        "part_shares": {name: fmean(name in grade.parts for grade in grades) for name in names},
        "standard_errors": each(_standard_error),
    }


def metrics_of(job: TrainJob, scores: dict[str, SetScores]) -> Metrics:
    """With named sets, `eval/reward` and the like are the means over the sets."""
    keys = ["reward", "length", "cut_off", "errors"]
    complete = [key for key in keys if all(key in one for one in scores.values())]
    metrics = {f"eval/{key}": fmean(one[key] for one in scores.values()) for key in complete}
    for name, one in scores.items():
        own = [*keys, f"pass@{one['samples']}"] if one["samples"] > 1 else keys
        metrics |= {prefix_of(job, name) + key: one[key] for key in own if key in one}
        metrics |= {f"{prefix_of(job, name)}parts/{part}": mean for part, mean in one["parts"].items()}
    return metrics


def summary_of(one: SetScores, name: str | None) -> str:
    """Describe a set's scores for the log."""
    reward = f"reward {one['reward']:.3f}" if "reward" in one else "no reward"
    shares = {"cut off": one["cut_off"], "failed": one["errors"]}
    parts = [f"{reward} on {one['prompts']} held-out prompts" + (f" of {name}" if name else "")]
    parts += [f"{share:.0%} {what}" for what, share in shares.items() if share]
    return ", ".join(parts)


def prefix_of(job: TrainJob, name: str) -> str:
    return f"eval/{name}/" if isinstance(job.data.eval, dict) else "eval/"


def _standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
