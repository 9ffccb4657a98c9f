"""Computes a run's speed and the time that it has left, from its job and its metrics."""

import math
from statistics import fmean

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.control.runs.metrics import Curve

Curves = dict[str, Curve]  # by the metric's name
RECENT = 10  # only this many of the latest steps count, since steps get slower as responses get longer
STALL = 3  # a step that takes this many times as long as any other was delayed, for example by a recovery
VERL_SAVE = "verl/timing_s/save_checkpoint"
VERL_EVAL = "verl/timing_s/testing"


def step_seconds(curves: Curves) -> Curve:
    """Returns the duration of each step without the time to save a checkpoint, which verl includes."""
    saves = curves.get(VERL_SAVE, {})
    return {step: seconds - saves.get(step, 0) for step, seconds in curves.get("time/step", {}).items()}


def tokens_per_second(curves: Curves) -> Curve:
    """Returns the response tokens trained per second at each step.

    For a step at which the trainer did not record this rate, it is derived from the other metrics.
    """
    derived = {}
    for step, seconds in step_seconds(curves).items():
        if seconds > 1e-9:
            rate = _response_tokens(curves, step) / seconds
            if 0 < rate < 1e30:
                derived[step] = rate
    return derived | curves.get("speed/tokens", {})


def _response_tokens(curves: Curves, step: int) -> float:
    """Returns a step's number of response tokens, from the metrics of our trainer, OpenRLHF or verl."""
    row = {name: curve[step] for name, curve in curves.items() if step in curve}
    if "response/tokens" in row:
        return row["response/tokens"]

    response_length = row.get("response/length", 0)
    responses = row.get("openrlhf/rollout/num_samples", 0)
    if "verl/prompt_length/mean" in row:
        sequence_length = response_length + row["verl/prompt_length/mean"]
        if sequence_length > 0:
            responses = row.get("verl/perf/total_num_tokens", 0) / sequence_length
    return responses * response_length


def typical_steps(curves: Curves, first_step: int) -> list[int]:
    """Returns the numbers of the recent steps whose duration is typical for the run, fastest first.

    The attempt's first step is left out, since it includes the warm-up. So is a single very slow step.
    """
    seconds = step_seconds(curves)
    recent = sorted(step for step in seconds if step > first_step)[-RECENT:]
    by_duration = sorted(recent, key=lambda step: seconds[step])

    if len(by_duration) > 2 and seconds[by_duration[-1]] > STALL * seconds[by_duration[-2]]:
        return by_duration[:-1]
    return by_duration


def recent_mean(curves: Curves, *names: str) -> float | None:
    """Returns the mean of the last three values of the first metric in `names` that exists, or None."""
    curve = next((curves[name] for name in names if name in curves), {})
    if not curve:
        return None
    return fmean(curve[step] for step in sorted(curve)[-3:])


def pauses(job: SamplingJob, curves: Curves, step: int, steps: int) -> float:
    """Estimates the seconds that a run of `steps` steps spends on evaluations and saves after `step`."""

    def times_due(interval: int) -> int:
        """Counts the remaining steps that are a multiple of `interval`, without the run's last step."""
        return (steps - 1) // interval - step // interval if interval else 0

    eval_interval = job.train.eval_every
    save_interval = job.checkpoint.steps
    # A checkpoint that is ranked by an evaluation's score needs an evaluation of its own.
    ranks_by_eval = job.engine == "builtin" and job.checkpoint.keep and job.score.startswith("eval/")
    rank_interval = save_interval if ranks_by_eval else 0

    # The last step always has both an evaluation and a save.
    due_for_both = times_due(math.lcm(eval_interval, rank_interval))
    evaluations = 1 + times_due(eval_interval) + times_due(rank_interval) - due_for_both
    saves = 1 + times_due(save_interval)

    # Until an evaluation has been timed, it is assumed to last as long as a step's sampling.
    eval_seconds = recent_mean(curves, "time/eval", VERL_EVAL, "time/generate") if job.data.eval else 0
    save_seconds = recent_mean(curves, "time/save", VERL_SAVE) if save_interval else 0
    return evaluations * (eval_seconds or 0) + saves * (save_seconds or 0)


def seconds_left(
    job: SamplingJob | None, curves: Curves, step: int, steps: int, first_step: int
) -> float | None:
    """Estimates the seconds from the end of `step` to the end of the run, or None if that is not possible.

    Without a `job` to give the intervals, evaluations and saves are assumed to come as often as so far.
    """
    seconds = step_seconds(curves)
    typical = typical_steps(curves, first_step)
    if not typical or step >= steps:
        return None

    steps_left = steps - step
    if job:
        paused = pauses(job, curves, step, steps)
    else:
        paused_so_far = sum(sum(curves.get(name, {}).values()) for name in ("time/eval", "time/save"))
        paused = steps_left * paused_so_far / len(seconds)

    typical_seconds = fmean(seconds[number] for number in typical)
    return max(0, steps_left * typical_seconds + paused)
