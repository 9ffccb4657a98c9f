"""The scores of an evaluation, with their standard errors. docs/guides/evaluate.md defines them."""

from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import Any

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.rewards.correctness import correctness, with_verdicts
from clusterctl.trainer.rollout.episode import Episode, group_members

SetScores = dict[str, Any]  # one set's entry in scores.json


def score_set(episodes: list[Episode], samples: int) -> SetScores:
    """Returns the scores of one held-out set, which has `samples` episodes for each prompt.

    A prompt's samples are not independent, so each mean and its error are taken over prompts.
    """
    grades = with_verdicts([episode.reward() for episode in episodes])
    groups = group_members(episodes)

    def by_prompt(values: list[float | None], combine: Any = fmean) -> list[float]:
        """Combines the values of each prompt's episodes, and leaves out those that are None."""
        combined = []
        for members in groups:
            known = [values[index] for index in members if values[index] is not None]
            if known:
                combined.append(combine(known))
        return combined

    totals = {"reward": by_prompt([grade.total for grade in grades])}
    right = correctness(grades)
    if right:
        totals[f"pass@{samples}"] = by_prompt(right, max)
    names = dict.fromkeys(chain(*(grade.parts for grade in grades)))
    parts = {name: by_prompt([grade.parts.get(name) for grade in grades]) for name in names}

    def each(statistic: Callable[[list[float]], float | None]) -> SetScores:
        """Applies a statistic to each total and to each part."""
        found: SetScores = {name: statistic(values) for name, values in totals.items() if values}
        found["parts"] = {name: statistic(values) for name, values in parts.items()}
        return found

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
    """Returns the sets' scores as metrics. With named sets, `eval/reward` and the like are their means."""
    keys = ["reward", "length", "cut_off", "errors"]
    metrics: Metrics = {}
    for key in keys:
        if all(key in set_scores for set_scores in scores.values()):
            metrics[f"eval/{key}"] = fmean(set_scores[key] for set_scores in scores.values())

    for name, set_scores in scores.items():
        prefix = prefix_of(job, name)
        samples = set_scores["samples"]
        own_keys = [*keys, f"pass@{samples}"] if samples > 1 else keys
        for key in own_keys:
            if key in set_scores:
                metrics[prefix + key] = set_scores[key]
        for part, mean in set_scores["parts"].items():
            metrics[f"{prefix}parts/{part}"] = mean
    return metrics


def summary_of(scores: SetScores, name: str | None) -> str:
    """Describes a set's scores for the log."""
    reward = f"reward {scores['reward']:.3f}" if "reward" in scores else "no reward"
    text = f"{reward} on {scores['prompts']} held-out prompts"
    if name:
        text += f" of {name}"
    if scores["cut_off"]:
        text += f", {scores['cut_off']:.0%} cut off"
    if scores["errors"]:
        text += f", {scores['errors']:.0%} failed"
    return text


def prefix_of(job: TrainJob, name: str) -> str:
    """Returns how the names of a held-out set's metrics begin."""
    return f"eval/{name}/" if isinstance(job.data.eval, dict) else "eval/"


def _standard_error(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return stdev(values) / len(values) ** 0.5
