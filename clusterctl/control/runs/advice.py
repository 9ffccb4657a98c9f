"""The one setting that would speed a run up most. A pure function of the job and its curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.control import engines
from clusterctl.control.engines.base import Settings
from clusterctl.control.runs import pace

LEAST_STEPS = 3
WORTHWHILE = 1.1  # a smaller speed-up is within the error of these estimates
FACTOR = 4  # by which an interval or a number of workers is raised
MOST_LAG = 2
MOST_PROCESSES = 16
MOST_REQUESTS = 64
# Rough shares of the time of sampling that vLLM, and that its CUDA graphs, save on a GPU.
VLLM_SAVES = 0.6
GRAPHS_SAVE = 0.25

Means = Mapping[str, float]  # of each metric over the latest steps, or 0
Candidate = tuple[float, Settings, str]  # the seconds that it saves in a step, the change, and the reason


@dataclass(frozen=True)
class Advice:
    settings: Settings
    speed_up: float  # estimated, of the whole run
    reason: str

    def __str__(self) -> str:
        change = " ".join(f"{key}={str(value).lower()}" for key, value in self.settings.items())
        return f"{change} would be about {self.speed_up:.1f}x as fast: {self.reason}"


def advise(job: SamplingJob, curves: pace.Curves, steps: int, first_step: int = 1) -> Advice | None:
    """`steps` is the length of the run, and `first_step` the first of its latest attempt."""
    typical = pace.typical_steps(curves, first_step)
    if len(typical) < LEAST_STEPS or steps < 1:
        return None
    mean: dict[str, float] = defaultdict(float)
    for name, curve in (curves | {"time/step": pace.step_seconds(curves)}).items():
        mean[name] = fmean([curve[step] for step in typical if step in curve] or [0])
    whole = mean["time/step"] + pace.pauses(job, curves, 0, steps) / steps
    candidates = [*_lag(job, mean), *_split(job, mean), *_sampler(job, mean), *_reward(job, mean)]
    found = [
        Advice(settings, whole / (whole - saved), reason)
        for saved, settings, reason in [*candidates, *_intervals(job, curves, steps)]
        if 0 < saved < whole and all(engines.takes(job, key) for key in settings)
    ]
    best = max(found, key=lambda advice: advice.speed_up, default=None)
    return best if best and best.speed_up >= WORTHWHILE else None


def _lag(job: SamplingJob, mean: Means) -> Iterator[Candidate]:
    """A lag of n spreads the longest response over n + 1 steps, and lets split sides work at once."""
    lag = job.rollout.lag
    sampling = mean["time/generate"]
    split = job.placement.mode == "split"
    more = {"rollout.lag": lag + 1}
    if lag < MOST_LAG and mean["response/longest"] > 0:
        length = mean["response/length"] * (1 + mean["rollout/dropped"] / job.rollout.prompts)  # with refills
        empty = 1 - (lag + 1) * length / mean["response/longest"]  # of the decoding slots
        saved = sampling * empty / (lag + 2)
        if split and lag:  # samplers that never rest gain nothing from a longer lead
            saved = min(saved, mean["idle/samplers"] * mean["time/step"])
        yield saved, more, "sampling waits for long responses"
    if split and not lag:
        learning = mean["time/forward"] + mean["time/update"]
        yield min(sampling, learning), more, "samplers and learners take turns"


def _split(job: SamplingJob, mean: Means) -> Iterator[Candidate]:
    """Shares out the same GPUs anew. A side that grows is taken to gain half of what it could."""
    layout = job.placement
    idle = (mean["idle/learners"], mean["idle/samplers"])
    if (
        layout.mode != "split"
        or layout.device != "cuda"
        or layout.on.given  # then no GPU can change sides
        or not (layout.learners and layout.engines and any(idle))
    ):
        return
    now = layout.learners, layout.engines

    def seconds(*counts: int) -> float:
        shares = (old / new for old, new in zip(now, counts, strict=True))
        busy = [(1 - rest) * max(share, (1 + share) / 2) for rest, share in zip(idle, shares, strict=True)]
        return mean["time/step"] * (max(busy) if job.rollout.lag else sum(busy))

    gpus = layout.learners + layout.engines * layout.tensor_parallel
    for learners in range(1, gpus - layout.tensor_parallel + 1):
        if job.batch % (learners * (job.train.micro_batch or 1)) == 0:
            samplers = (gpus - learners) // layout.tensor_parallel
            change = {"placement.learners": learners, "placement.engines": samplers}
            side = "samplers" if learners > layout.learners else "learners"
            yield seconds(*now) - seconds(learners, samplers), change, f"the {side} are often idle"


def _sampler(job: SamplingJob, mean: Means) -> Iterator[Candidate]:
    if job.placement.device == "cpu":
        return
    if job.rollout.backend == "transformers":
        yield VLLM_SAVES * mean["time/generate"], {"rollout.backend": "vllm"}, "transformers samples slowly"
    elif job.rollout.enforce_eager:
        yield GRAPHS_SAVE * mean["time/generate"], {"rollout.enforce_eager": False}, "vLLM has no CUDA graphs"


def _reward(job: SamplingJob, mean: Means) -> Iterator[Candidate]:
    """Only the scoring that outlasts the learners' passes without gradients holds a step up."""
    reward = job.reward
    if not reward or reward.model or (reward.rule and "workers" not in reward.model_fields_set):
        return  # such a rule has the head's cores already
    workers = min(
        FACTOR * reward.workers, MOST_REQUESTS if reward.url else MOST_PROCESSES, job.rollout.sequences
    )
    passes = job.algorithm.kl_coef > 0 or job.has_critic
    least = passes * mean["time/update"] / job.train.ppo_epochs / 3
    saved = min(mean["time/reward"] * (1 - reward.workers / workers), mean["time/forward"] - least)
    yield saved, {"reward.workers": workers}, "steps wait for their scores"


def _intervals(job: SamplingJob, curves: pace.Curves, steps: int) -> Iterator[Candidate]:
    timed = {name: curve for name, curve in curves.items() if name != "time/generate"}  # no guesses
    for table, key, now, what in (
        ("train", "eval_every", job.train.eval_every, "evaluations"),
        ("checkpoint", "every", job.checkpoint.steps, "checkpoints"),
    ):
        section = getattr(job, table)
        interval = FACTOR * now
        rarer = job.model_copy(update={table: section.model_copy(update={key: interval})})
        saved = pace.pauses(job, timed, 0, steps) - pace.pauses(rarer, timed, 0, steps)
        yield saved / steps, {f"{table}.{key}": interval}, f"{what} hold training up"
