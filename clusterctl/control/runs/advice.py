"""Suggests the one change of settings that would speed a run up most, from its job and its metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.control import engines
from clusterctl.control.engines.base import Settings
from clusterctl.control.runs import pace

MIN_STEPS = 3  # no advice is given until this many typical steps have been timed
WORTHWHILE = 1.1  # a smaller speed-up is within the error of these estimates
FACTOR = 4  # by which an interval or a number of workers is raised
MAX_LAG = 2
MAX_REWARD_PROCESSES = 16
MAX_REWARD_REQUESTS = 64
# Roughly the share of the sampling time on a GPU that is saved by vLLM, and by its CUDA graphs.
VLLM_SAVES = 0.6
GRAPHS_SAVE = 0.25

Means = Mapping[str, float]  # each metric's mean over the latest steps; 0 for a metric that is missing


class _Candidate(NamedTuple):
    """A change of settings that might speed a run up."""

    saved: float  # seconds for each step
    settings: Settings
    reason: str


@dataclass(frozen=True)
class Advice:
    """A suggested change of a job's settings, with its estimated speed-up and the reason for it."""

    settings: Settings
    speed_up: float  # of the whole run
    reason: str

    def __str__(self) -> str:
        change = " ".join(f"{key}={str(value).lower()}" for key, value in self.settings.items())
        return f"{change} would be about {self.speed_up:.1f}x as fast: {self.reason}"


def advise(job: SamplingJob, curves: pace.Curves, steps: int, first_step: int = 1) -> Advice | None:
    """Returns the change that would speed the run up most, or None if no change is known to be worthwhile.

    `steps` is the length of the run, and `first_step` is the first step of its latest attempt.
    """
    typical = pace.typical_steps(curves, first_step)
    if len(typical) < MIN_STEPS or steps < 1:
        return None

    mean = _means(curves, typical)
    step_with_pauses = mean["time/step"] + pace.pauses(job, curves, 0, steps) / steps
    candidates = [
        *_more_lag(job, mean),
        *_other_splits(job, mean),
        *_faster_sampler(job, mean),
        *_more_reward_workers(job, mean),
        *_longer_intervals(job, curves, steps),
    ]

    options = []
    for saved, settings, reason in candidates:
        if 0 < saved < step_with_pauses and all(engines.takes(job, key) for key in settings):
            options.append(Advice(settings, step_with_pauses / (step_with_pauses - saved), reason))

    best = max(options, key=lambda advice: advice.speed_up, default=None)
    return best if best and best.speed_up >= WORTHWHILE else None


def _means(curves: pace.Curves, steps: list[int]) -> Means:
    """Returns the mean of each metric over the given steps. The time of a step excludes its save."""
    curves = curves | {"time/step": pace.step_seconds(curves)}
    means: dict[str, float] = defaultdict(float)
    for name, curve in curves.items():
        values = [curve[step] for step in steps if step in curve]
        means[name] = fmean(values) if values else 0.0
    return means


def _more_lag(job: SamplingJob, mean: Means) -> Iterator[_Candidate]:
    """Estimates the time that is saved by raising `rollout.lag` by one.

    A lag of n spreads the longest response over n + 1 steps. In split mode, a lag also lets the samplers and
    the learners work at the same time.
    """
    lag = job.rollout.lag
    sampling = mean["time/generate"]
    is_split = job.placement.mode == "split"
    change = {"rollout.lag": lag + 1}

    if lag < MAX_LAG and mean["response/longest"] > 0:
        with_refills = 1 + mean["rollout/dropped"] / job.rollout.prompts
        length = mean["response/length"] * with_refills
        empty_slots = 1 - (lag + 1) * length / mean["response/longest"]  # a share of the decoding slots
        saved = sampling * empty_slots / (lag + 2)
        if is_split and lag:  # samplers that are never idle gain nothing from more lag
            saved = min(saved, mean["idle/samplers"] * mean["time/step"])
        yield _Candidate(saved, change, "sampling waits for long responses")

    if is_split and not lag:
        learning = mean["time/forward"] + mean["time/update"]
        yield _Candidate(min(sampling, learning), change, "samplers and learners take turns")


def _other_splits(job: SamplingJob, mean: Means) -> Iterator[_Candidate]:
    """Estimates the time that is saved by each way to divide the job's GPUs between learners and samplers."""
    layout = job.placement
    if layout.mode != "split" or layout.device != "cuda":
        return
    if layout.on.given:  # the roles are pinned to nodes, so no GPU can change its role
        return
    old_learners = layout.learners
    old_samplers = layout.engines
    if not old_learners or not old_samplers or not (mean["idle/learners"] or mean["idle/samplers"]):
        return

    def step_seconds(learners: int, samplers: int) -> float:
        learning = _busy_share(mean["idle/learners"], old_learners, learners)
        sampling = _busy_share(mean["idle/samplers"], old_samplers, samplers)
        busy = max(learning, sampling) if job.rollout.lag else learning + sampling
        return mean["time/step"] * busy

    gpus = old_learners + old_samplers * layout.tensor_parallel
    for learners in range(1, gpus - layout.tensor_parallel + 1):
        if job.batch % (learners * (job.train.micro_batch or 1)) != 0:
            continue
        samplers = (gpus - learners) // layout.tensor_parallel
        saved = step_seconds(old_learners, old_samplers) - step_seconds(learners, samplers)
        change = {"placement.learners": learners, "placement.engines": samplers}
        idle_role = "samplers" if learners > old_learners else "learners"
        yield _Candidate(saved, change, f"the {idle_role} are often idle")


def _busy_share(idle: float, old_count: int, new_count: int) -> float:
    """Estimates the share of the current step time for which a role is busy with `new_count` workers.

    A role that gets more workers is assumed to gain only half of the ideal saving.
    """
    ratio = old_count / new_count
    return (1 - idle) * max(ratio, (1 + ratio) / 2)


def _faster_sampler(job: SamplingJob, mean: Means) -> Iterator[_Candidate]:
    """Estimates the time that a GPU job saves by sampling with vLLM, or by turning on vLLM's CUDA graphs."""
    if job.placement.device == "cpu":
        return

    sampling = mean["time/generate"]
    if job.rollout.backend == "transformers":
        yield _Candidate(VLLM_SAVES * sampling, {"rollout.backend": "vllm"}, "transformers samples slowly")
    elif job.rollout.enforce_eager:
        yield _Candidate(GRAPHS_SAVE * sampling, {"rollout.enforce_eager": False}, "vLLM has no CUDA graphs")


def _more_reward_workers(job: SamplingJob, mean: Means) -> Iterator[_Candidate]:
    """Estimates the time that is saved by raising `reward.workers`.

    Scoring overlaps with the learners' forward passes without gradients, so only the rest delays a step.
    """
    reward = job.reward
    if not reward or reward.model:
        return
    if reward.rule and "workers" not in reward.model_fields_set:
        return  # by default, a rule already uses the head's cores

    limit = MAX_REWARD_REQUESTS if reward.url else MAX_REWARD_PROCESSES
    workers = min(FACTOR * reward.workers, limit, job.rollout.sequences)

    forward_seconds = 0.0
    if job.algorithm.kl_coef > 0 or job.has_critic:
        forward_seconds = mean["time/update"] / job.train.ppo_epochs / 3  # a third of a training pass

    scoring_saved = mean["time/reward"] * (1 - reward.workers / workers)
    saved = min(scoring_saved, mean["time/forward"] - forward_seconds)
    yield _Candidate(saved, {"reward.workers": workers}, "steps wait for their scores")


def _longer_intervals(job: SamplingJob, curves: pace.Curves, steps: int) -> Iterator[_Candidate]:
    """Estimates the time that is saved by evaluating less often, and by saving checkpoints less often."""
    # Without this curve, `pauses` does not guess the length of an evaluation that has not been timed.
    timed = {name: curve for name, curve in curves.items() if name != "time/generate"}

    for table, key, current, what in (
        ("train", "eval_every", job.train.eval_every, "evaluations"),
        ("checkpoint", "every", job.checkpoint.steps, "checkpoints"),
    ):
        interval = FACTOR * current
        changed_table = getattr(job, table).model_copy(update={key: interval})
        changed_job = job.model_copy(update={table: changed_table})
        saved = pace.pauses(job, timed, 0, steps) - pace.pauses(changed_job, timed, 0, steps)
        yield _Candidate(saved / steps, {f"{table}.{key}": interval}, f"{what} hold training up")
