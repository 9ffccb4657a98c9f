"""Fills in the memory keys that a job leaves out, by what its learners measure, and backs them off."""

from typing import NamedTuple

from clusterctl.common.config import memory_choices
from clusterctl.common.config.memory_choices import GIB, PassChoice, Savings
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.sampling import Backend, vllm
from clusterctl.trainer.workers import zero_stage
from clusterctl.trainer.workers.actors import ActorGroup, OutOfMemory
from clusterctl.trainer.workers.learner import Learner

MAX_BACKOFFS = 3
HALVINGS_FIRST = 2  # of a pass, before a higher ZeRO stage, which sends gradients after every pass


class Backoff(NamedTuple):
    """How often the run has had to make its passes, and its engines, smaller."""

    passes: int = 0
    engine: int = 0
    zero_stage: int = 0  # the lowest that may still fit


class MemoryFit:
    """The choices of one start of the workers."""

    def __init__(self, job: TrainJob, backend: Backend | None, backoff: Backoff | None = None) -> None:
        self.job = job
        self.backoff = backoff or Backoff()
        self.utilization = job.sampling.rollout.gpu_memory_utilization if backend is vllm else None
        self.chooses_engine = job.placement.device == "cuda" and backend is vllm and not self.utilization
        self.chose_passes = False

    def choose_stage(self, learners: ActorGroup[Learner], roles: list[str]) -> TrainJob:
        """Returns the job with its ZeRO stage, for learners that are not built yet."""
        self.job = zero_stage.settled(self.job, learners, roles, self.backoff.zero_stage)
        return self.job

    def choose_parking(self, learners: ActorGroup[Learner]) -> None:
        """For learners that take turns with engines, once they have loaded and before those start."""
        parks = self.job.train.park_frozen
        if parks is None:
            gpus = filter(None, learners.run(Learner.shared_gpu))
            parks = any(gpu.needs_parking(self.utilization) or self.backoff.engine for gpu in gpus)
        if parks and (parked := max(learners.run(Learner.start_parking))):
            note(f"train.park_frozen = true: {parked / GIB:.1f} GiB wait in host memory while engines work")

    def choose_pass(self, groups: list[ActorGroup[Learner]]) -> int | None:
        """Sets the learners' savings, and returns the tokens of a pass."""
        train = self.job.train
        ranks = []
        if memory_choices.is_left_open(train):
            measuring = [group.start(Learner.pass_memory) for group in groups]
            ranks = [rank for wait in measuring for rank in wait() if rank]
        if not ranks:
            _set_savings(groups, _verified(groups, memory_choices.given_savings(train)))
            return train.micro_tokens
        while True:
            choice = memory_choices.choose_pass(train, self.job.length, ranks, self.backoff.passes)
            working = _verified(groups, choice.savings)
            if working == choice.savings:
                break
            failed = [key for key in Savings._fields if getattr(working, key) != getattr(choice.savings, key)]
            train = train.model_copy(update=dict.fromkeys(failed, False))
        self._take(groups, choice, min(rank.room for rank in ranks))
        return choice.tokens

    def _take(self, groups: list[ActorGroup[Learner]], choice: PassChoice, room: float) -> None:
        _set_savings(groups, choice.savings)
        self.chose_passes = True
        note(f"{choice}, for {room / GIB:.1f} GiB of free memory")

    def backoff_after(self, error: OutOfMemory) -> Backoff | None:
        """Returns None if all that may help is set by the job, or was tried too often."""
        higher = zero_stage.open_stages(self.job)[1:]
        if error.passes and higher and (not self.chose_passes or self.backoff.passes >= HALVINGS_FIRST):
            return self.backoff._replace(passes=0, zero_stage=higher[0])
        more = self.backoff._replace(
            passes=self.backoff.passes + (error.passes and self.chose_passes),
            engine=self.backoff.engine + (error.engine and self.chooses_engine),
        )
        return more if more != self.backoff and max(more.passes, more.engine) <= MAX_BACKOFFS else None


def _verified(groups: list[ActorGroup[Learner]], savings: Savings) -> Savings:
    """Returns those that work on every rank. Under ZeRO-3, one that tiled alone would hang the others."""
    verdicts = [verdict for group in groups for verdict in group.run(Learner.verified_savings, savings)]
    return Savings(*map(all, zip(*verdicts, strict=True)))


def _set_savings(groups: list[ActorGroup[Learner]], savings: Savings) -> None:
    for group in groups:
        group.run(Learner.set_savings, savings)
