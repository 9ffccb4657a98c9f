"""How fast a run goes, and how long its remaining steps take. Pure functions of a job and its curves."""

import math
from statistics import fmean

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.control.runs.metrics import Curve

Curves = dict[str, Curve]
RECENT = 10  # steps, since a step grows with its responses
STALL = 3  # a step that takes so many times as long as any other was held up, as by a recovery
VERL_SAVE = "verl/timing_s/save_checkpoint"
VERL_EVAL = "verl/timing_s/testing"


def step_seconds(curves: Curves) -> Curve:
    """The time of each step without its save, which verl counts in."""
    saves = curves.get(VERL_SAVE, {})
    return {step: seconds - saves.get(step, 0) for step, seconds in curves.get("time/step", {}).items()}


def tokens_per_second(curves: Curves) -> Curve:
    """Trained response tokens a second. Where the trainer did not record them, from what it did."""

    def tokens(step: int) -> float:
        row = {name: curve[step] for name, curve in curves.items() if step in curve}
        length = row.get("response/length", 0)
        responses = row.get("openrlhf/rollout/num_samples", 0)
        whole = length + row.get("verl/prompt_length/mean", -length)
        if whole > 0:
            responses = row.get("verl/perf/total_num_tokens", 0) / whole
        return row.get("response/tokens", responses * length)

    rates = {step: tokens(step) / seconds for step, seconds in step_seconds(curves).items() if seconds > 1e-9}
    return {step: rate for step, rate in rates.items() if 0 < rate < 1e30} | curves.get("speed/tokens", {})


def typical_steps(curves: Curves, first_step: int) -> list[int]:
    """The latest steps, less the attempt's first, which warms up, and less one that was held up."""
    seconds = step_seconds(curves)
    steps = sorted(sorted(step for step in seconds if step > first_step)[-RECENT:], key=seconds.__getitem__)
    return steps[:-1] if len(steps) > 2 and seconds[steps[-1]] > STALL * seconds[steps[-2]] else steps


def recent_mean(curves: Curves, *names: str) -> float | None:
    """The mean of the last few values of a metric that only some steps have, under any of its names."""
    curve = next((curves[name] for name in names if name in curves), {})
    return fmean(curve[step] for step in sorted(curve)[-3:]) if curve else None


def pauses(job: SamplingJob, curves: Curves, step: int, steps: int) -> float:
    """The seconds of the evaluations and the saves that follow the steps after `step`."""

    def multiples(interval: int) -> int:  # before the last step, which has both anyway
        return (steps - 1) // interval - step // interval if interval else 0

    every = job.train.eval_every
    saves = job.checkpoint.steps
    ranks = job.engine == "builtin" and job.checkpoint.keep and job.score.startswith("eval/")
    ranked = saves if ranks else 0
    evaluations = 1 + multiples(every) + multiples(ranked) - multiples(math.lcm(every, ranked))
    # Until an evaluation has been timed, it is taken to last as long as a step's sampling.
    evaluating = recent_mean(curves, "time/eval", VERL_EVAL, "time/generate") if job.data.eval else 0
    saving = recent_mean(curves, "time/save", VERL_SAVE) if saves else 0
    return evaluations * (evaluating or 0) + (1 + multiples(saves)) * (saving or 0)


def seconds_left(
    job: SamplingJob | None, curves: Curves, step: int, steps: int, first_step: int
) -> float | None:
    """From the end of `step`. Without a job's intervals, pauses are taken to come as often as so far."""
    seconds = step_seconds(curves)
    typical = typical_steps(curves, first_step)
    if not typical or step >= steps:
        return None
    if job:
        paused = pauses(job, curves, step, steps)
    else:
        spent = sum(sum(curves.get(name, {}).values()) for name in ("time/eval", "time/save"))
        paused = (steps - step) * spent / len(seconds)
    return max(0, (steps - step) * fmean(seconds[one] for one in typical) + paused)
