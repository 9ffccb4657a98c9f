"""The driver's handle on whatever samples: engines, or else the learners' own policy."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from clusterctl.common.config.train_job import TrainJob
from clusterctl.trainer.sampling import Backend, EngineSpec, PollResult, Request, Response, Sampler
from clusterctl.trainer.workers.actors import ActorCall, ActorGroup
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.speeds import Speeds


class Samplers:
    """Starts and collects polls of the samplers, and measures their speed.

    On its own, as in `eval`, its engines keep the weights that they loaded. The subclass `Workers` adds
    learners and the weight sync.
    """

    learners: ActorGroup[Learner]

    def __init__(self, job: TrainJob, backend: Backend | None, stop_tokens: list[int]) -> None:
        self.job = job
        self.backend = backend
        self.stop_tokens = stop_tokens
        self.engines: ActorGroup[Sampler] | None = None
        self.sampling = 0.0  # the mean seconds for which a sampler has worked in this step

    @property
    def samplers(self) -> int:
        """The number of samplers."""
        return len(self._sampling_group)

    @property
    def _sampling_group(self) -> ActorGroup[Any]:
        return self.engines or self.learners

    @cached_property
    def speeds(self) -> Speeds:
        return Speeds(self.job.sampling, self.samplers)

    @cached_property
    def capacities(self) -> list[int]:
        """How many requests each sampler decodes at once."""
        if self.engines:
            return self.engines.run(Sampler.capacity)
        return [self.job.sampling.rollout.max_sequences] * self.samplers

    def start_alone(self, slots: Slots, neighbours: Callable[[], object]) -> None:
        """Starts engines with no learners. `neighbours` waits until others on their GPUs have loaded."""
        assert self.backend
        self.engines = slots.start("sampler", self.backend.ENGINE, slots.engines)
        neighbours()

        constructors = []
        for index in range(self.samplers):
            spec = EngineSpec(
                self.job.sampling, index, dtype="auto", stop_tokens=self.stop_tokens, sleeps=False
            )
            constructors.append(partial(self.backend.ENGINE, spec))
        wait = self.engines.construct(constructors)
        wait()

    def sync(self) -> None:
        """Gives the engines the policy's current weights."""

    def sleep_engines(self) -> None:
        """Has the engines that share GPUs free their memory for the learners."""

    def start_poll(
        self, sampler: int, added: dict[int, Request], rounds: int | None
    ) -> ActorCall[PollResult]:
        """Starts `Sampler.poll` on one sampler."""
        if self.engines:
            return self.engines.start_one(sampler, Sampler.poll, added, rounds)
        return self.learners.start_one(sampler, Learner.poll, added, rounds, self.stop_tokens)

    def first_done(self, polls: list[ActorCall[PollResult]]) -> ActorCall[PollResult]:
        """Returns whichever poll ends first. `polls` must be in the order in which they started."""
        is_one_sampler = len({poll.index for poll in polls}) == 1
        if is_one_sampler:  # it answers in order
            return polls[0]
        return self._sampling_group.first_done(polls)

    def finish_poll(self, poll: ActorCall[PollResult]) -> PollResult:
        """Waits for a poll, records how long it took, and returns its result."""
        result = poll.result()
        self.sampling += result.seconds / self.samplers
        self.speeds.record(poll.index, result)
        return result

    def abort(self, samplers: list[int]) -> list[dict[int, Response]]:
        """Ends all requests of these samplers, and returns each one's responses so far."""
        if self.engines:
            calls = [self.engines.start_one(sampler, Sampler.abort) for sampler in samplers]
        else:
            calls = [self.learners.start_one(sampler, Learner.abort) for sampler in samplers]
        return [call.result() for call in calls]
