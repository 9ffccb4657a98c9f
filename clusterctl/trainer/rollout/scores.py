"""The scores of an evaluation, with their standard errors. docs/evaluation.md defines them."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from clusterctl.config.ppo import PpoJob
from clusterctl.runfolder.records import Metrics
from clusterctl.trainer.rollout.trajectory import Trajectory

PASS_MARK = 1.0  # the least reward of a response that passes

SetScores = dict[str, Any]  # one set's entry in scores.json


def score_set(trajectories: list[Trajectory], samples: int) -> SetScores:
    """A prompt's samples are not independent, so each mean and its error are taken over prompts."""
    grades = [trajectory.reward() for trajectory in trajectories]
    groups = [grades[first : first + samples] for first in range(0, len(grades), samples)]
    totals = {
        "reward": [fmean(grade.total for grade in group) for group in groups],
        f"pass@{samples}": [float(any(grade.total >= PASS_MARK for grade in group)) for group in groups],
    }
    parts = {
        name: [fmean(own) for group in groups if (own := [g.parts[name] for g in group if name in g.parts])]
        for name in dict.fromkeys(name for grade in grades for name in grade.parts)
    }

    def each(statistic: Any) -> SetScores:
        return {name: statistic(values) for name, values in totals.items()} | {
            "parts": {name: statistic(values) for name, values in parts.items()}
        }

    length = fmean(len(trajectory.places) for trajectory in trajectories)
    return {
        "prompts": len(groups),
        "samples": samples,
        "length": length,
        **each(fmean),
        "errors": each(_error),
    }


def metrics_of(job: PpoJob, scores: dict[str, SetScores]) -> Metrics:
    """With named sets, `eval/reward` and `eval/length` are the means over the sets."""
    metrics = {f"eval/{key}": fmean(one[key] for one in scores.values()) for key in ("reward", "length")}
    for name, one in scores.items():
        keys = ["reward", "length", *[f"pass@{one['samples']}"] * (one["samples"] > 1)]
        metrics |= {prefix_of(job, name) + key: one[key] for key in keys}
        metrics |= {f"{prefix_of(job, name)}parts/{part}": mean for part, mean in one["parts"].items()}
    return metrics


def prefix_of(job: PpoJob, name: str) -> str:
    return f"eval/{name}/" if isinstance(job.data.eval, dict) else "eval/"


def _error(values: Sequence[float]) -> float | None:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
