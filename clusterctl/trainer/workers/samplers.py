"""The driver's handle on whatever samples: engines, or else the learners' own policy."""

from collections.abc import Callable
from functools import cached_property, partial

from clusterctl.common.config.train_job import TrainJob
from clusterctl.trainer.sampling import Backend, EngineSpec, PollResult, Request, Response, Sampler
from clusterctl.trainer.workers.actors import ActorCall, ActorGroup
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.speeds import Speeds


class Samplers:
    """Alone, its engines keep the weights that they loaded. `Workers` adds learners, and the weight sync."""

    learners: ActorGroup[Learner]

    def __init__(self, job: TrainJob, backend: Backend | None, stop_tokens: list[int]) -> None:
        self.job = job
        self.backend = backend
        self.stop_tokens = stop_tokens
        self.engines: ActorGroup[Sampler] | None = None
        self.sampling = 0.0  # their seconds at work in this step

    @property
    def samplers(self) -> int:
        return len(self.engines or self.learners)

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
        """Starts the engines. `neighbours` waits until others on their GPUs have loaded."""
        assert self.backend
        self.engines = slots.start("sampler", self.backend.ENGINE, slots.engines)
        neighbours()
        specs = [
            EngineSpec(self.job.sampling, index, "auto", self.stop_tokens, False)
            for index in range(self.samplers)
        ]
        self.engines.construct([partial(self.backend.ENGINE, spec) for spec in specs])()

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
        """Waits for whichever poll ends first. They are in the order of their starts."""
        is_one_sampler = len({poll.index for poll in polls}) == 1
        return polls[0] if is_one_sampler else (self.engines or self.learners).first_done(polls)

    def finish_poll(self, poll: ActorCall[PollResult]) -> PollResult:
        result = poll.result()
        self.sampling += result.seconds / self.samplers
        self.speeds.record(poll.index, result)
        return result

    def abort(self, samplers: list[int]) -> list[dict[int, Response]]:
        """Ends all requests of these samplers."""
        if self.engines:
            calls = [self.engines.start_one(sampler, Sampler.abort) for sampler in samplers]
        else:
            calls = [self.learners.start_one(sampler, Learner.abort) for sampler in samplers]
        return [call.result() for call in calls]
