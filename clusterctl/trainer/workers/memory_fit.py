"""Chooses the memory settings that a job leaves out, by what its learners measure.

After a GPU has run out of memory, it chooses again with more room to spare. That is called a back-off.
"""

from typing import NamedTuple

from clusterctl.common.config import memory_choices
from clusterctl.common.config.memory_choices import GIB, PassMemory, Savings
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.sampling import Backend, vllm
from clusterctl.trainer.workers import zero_stage
from clusterctl.trainer.workers.actors import ActorGroup, OutOfMemory
from clusterctl.trainer.workers.learner import Learner

MAX_BACKOFFS = 3
# A pass is halved this often before a higher ZeRO stage is tried, which sends gradients after every pass.
HALVINGS_FIRST = 2


class Backoff(NamedTuple):
    """How often the run has had to make its passes, and its engines, smaller."""

    passes: int = 0
    engine: int = 0
    zero_stage: int = 0  # the lowest stage that may still fit


class MemoryFit:
    """Makes the choices for one start of the workers, and the back-off for the next if this one fails."""

    def __init__(self, job: TrainJob, backend: Backend | None, backoff: Backoff | None = None) -> None:
        self.job = job
        self.backoff = backoff or Backoff()
        self.utilization = job.sampling.rollout.gpu_memory_utilization if backend is vllm else None
        self.chooses_engine = job.placement.device == "cuda" and backend is vllm and not self.utilization
        self.chose_passes = False

    def choose_stage(self, learners: ActorGroup[Learner], roles: list[str]) -> TrainJob:
        """Returns the job with its ZeRO stage, for learners that are not built yet."""
        self.job = zero_stage.with_fitting_stage(self.job, learners, roles, self.backoff.zero_stage)
        return self.job

    def choose_parking(self, learners: ActorGroup[Learner]) -> None:
        """Decides whether learners that take turns with engines park their frozen weights in host memory.

        Call it once the learners have loaded, and before the engines start.
        """
        parks = self.job.train.park_frozen
        if parks is None:
            gpus = [gpu for gpu in learners.run(Learner.shared_gpu) if gpu]
            parks = any(gpu.needs_parking(self.utilization) or self.backoff.engine for gpu in gpus)
        if not parks:
            return

        parked = max(learners.run(Learner.start_parking))
        if parked:
            note(f"train.park_frozen = true: {parked / GIB:.1f} GiB wait in host memory while engines work")

    def choose_pass(self, groups: list[ActorGroup[Learner]]) -> int | None:
        """Sets the learners' memory savings, and returns the number of tokens in one pass."""
        train = self.job.train
        measured = _measure(groups) if memory_choices.is_left_open(train) else []
        if not measured:
            savings = _verified(groups, memory_choices.given_savings(train))
            _set_savings(groups, savings)
            return train.micro_tokens

        # A saving that does not work on this model is turned off, and the choice is made again.
        while True:
            choice = memory_choices.choose_pass(train, self.job.length, measured, self.backoff.passes)
            working = _verified(groups, choice.savings)
            if working == choice.savings:
                break
            failed = [key for key in Savings._fields if getattr(working, key) != getattr(choice.savings, key)]
            train = train.model_copy(update=dict.fromkeys(failed, False))

        _set_savings(groups, choice.savings)
        self.chose_passes = True
        room = min(rank.room for rank in measured)
        note(f"{choice}, for {room / GIB:.1f} GiB of free memory")
        return choice.tokens

    def backoff_after(self, error: OutOfMemory) -> Backoff | None:
        """Returns the back-off for the next start.

        Returns None if the job itself sets all that may help, or if that was tried too often.
        """
        higher_stages = zero_stage.allowed_stages(self.job)[1:]
        may_halve_first = self.chose_passes and self.backoff.passes < HALVINGS_FIRST
        if error.passes and higher_stages and not may_halve_first:
            return self.backoff._replace(passes=0, zero_stage=higher_stages[0])

        backoff = self.backoff
        if error.passes and self.chose_passes:
            backoff = backoff._replace(passes=backoff.passes + 1)
        if error.engine and self.chooses_engine:
            backoff = backoff._replace(engine=backoff.engine + 1)
        if backoff == self.backoff or max(backoff.passes, backoff.engine) > MAX_BACKOFFS:
            return None
        return backoff


def _measure(groups: list[ActorGroup[Learner]]) -> list[PassMemory]:
    """Returns the memory of a pass on each rank. Ranks on CPUs measure nothing."""
    waits = [group.start(Learner.pass_memory) for group in groups]
    measured = []
    for wait in waits:
        measured += [rank for rank in wait() if rank]
    return measured


def _verified(groups: list[ActorGroup[Learner]], savings: Savings) -> Savings:
    """Returns the savings that work on every rank.

    All ranks must use the same: under ZeRO-3, a rank that tiled alone would hang the others.
    """
    verdicts = []
    for group in groups:
        verdicts += group.run(Learner.verified_savings, savings)
    works_everywhere = [all(on_each_rank) for on_each_rank in zip(*verdicts, strict=True)]
    return Savings(*works_everywhere)


def _set_savings(groups: list[ActorGroup[Learner]], savings: Savings) -> None:
    for group in groups:
        group.run(Learner.set_savings, savings)
