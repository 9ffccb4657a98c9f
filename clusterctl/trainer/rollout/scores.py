"""The scores of an evaluation, with their standard errors. docs/evaluation.md defines them."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any

from clusterctl.config.ppo import PpoJob
from clusterctl.rewards.base import Grade
from clusterctl.runfolder.records import Metrics
from clusterctl.trainer.rollout.trajectory import Trajectory

# The parts by which a reward says whether the answer is right. verl's is `acc`.
RIGHT_PARTS = ("acc", "accuracy", "correct", "correctness", "right", "pass", "passed", "success")

SetScores = dict[str, Any]  # one set's entry in scores.json


def score_set(trajectories: list[Trajectory], samples: int) -> SetScores:
    """A prompt's samples are not independent, so each mean and its error are taken over prompts."""
    grades = [trajectory.reward() for trajectory in trajectories]
    groups = [grades[first : first + samples] for first in range(0, len(grades), samples)]

    def by_prompt(value: Callable[[Grade], float | None], combine: Any = fmean) -> list[float]:
        found = ([one for one in map(value, group) if one is not None] for group in groups)
        return [combine(values) for values in found if values]

    totals = {"reward": by_prompt(lambda grade: grade.total)}
    if is_right := _rightness(grades):
        totals[f"pass@{samples}"] = by_prompt(is_right, max)
    names = dict.fromkeys(name for grade in grades for name in grade.parts)
    parts = {name: by_prompt(lambda grade, name=name: grade.parts.get(name)) for name in names}  # type: ignore[misc]

    def each(statistic: Callable[[list[float]], float | None]) -> SetScores:
        found = {name: statistic(values) for name, values in totals.items() if values}
        return found | {"parts": {name: statistic(values) for name, values in parts.items()}}

    return {
        "prompts": len(groups),
        "samples": samples,
        "length": fmean(len(trajectory.places) for trajectory in trajectories),
        "cut_off": fmean(not trajectory.finished for trajectory in trajectories),
        "errors": fmean(grade.error is not None for grade in grades),
        "unscored": fmean(grade.total is None for grade in grades),
        **each(fmean),
        "standard_errors": each(_standard_error),
    }


def _rightness(grades: list[Grade]) -> Callable[[Grade], float | None] | None:
    """Return what says 1 for a right answer and 0 for a wrong one, or None if the reward does not tell.

    A shaped reward may reach 1 for a wrong answer. So this takes a part that is named for it, or else a
    reward that has no parts and is either 1 or one of 0 and -1.
    """
    scored = [grade for grade in grades if grade.total is not None and not grade.error]
    names = {name.casefold(): name for grade in scored for name in grade.parts}
    part = next((names[name] for name in RIGHT_PARTS if name in names), None)
    if part is None:
        totals = {grade.total for grade in scored}
        if names or not (totals <= {0, 1} or totals <= {-1, 1}):
            return None

    def is_right(grade: Grade) -> float | None:
        if grade.error:  # whatever `reward.on_error` pays
            return 0.0
        value = grade.total if part is None else grade.parts.get(part)
        return None if value is None else float(value >= 1)

    return is_right


def metrics_of(job: PpoJob, scores: dict[str, SetScores]) -> Metrics:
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


def prefix_of(job: PpoJob, name: str) -> str:
    return f"eval/{name}/" if isinstance(job.data.eval, dict) else "eval/"


def _standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
