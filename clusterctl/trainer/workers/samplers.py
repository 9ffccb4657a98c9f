"""The driver's handle on whatever samples: engines, or else the learners' own policy."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.sampling import Backend, EngineSpec, PollResult, Request, Response, Sampler
from clusterctl.trainer.workers.actors import ActorGroup, Pending, Slots
from clusterctl.trainer.workers.learner import Learner


class Samplers:
    """Alone, its engines keep the weights that they loaded. `Workers` adds learners, and the weight sync."""

    learners: ActorGroup[Learner]

    def __init__(self, job: PpoJob, backend: Backend | None, stop_tokens: list[int]) -> None:
        self.job, self.backend, self.stop_tokens = job, backend, stop_tokens
        self.engines: ActorGroup[Sampler] | None = None
        self.sampling = 0.0  # their seconds at work in this step

    @property
    def samplers(self) -> int:
        return len(self.engines or self.learners)

    def start_alone(self, slots: Slots, neighbours: Callable[[], object]) -> None:
        """Starts the engines. `neighbours` waits until others on their GPUs have loaded."""
        assert self.backend
        self.engines = slots.start("sampler", self.backend.ENGINE, slots.engines)
        neighbours()
        specs = [
            EngineSpec(self.job, index, "auto", self.stop_tokens, False) for index in range(self.samplers)
        ]
        self.engines.construct([partial(self.backend.ENGINE, spec) for spec in specs])()

    def sync(self) -> None:
        """Gives the engines the policy's current weights."""

    def sleep_engines(self) -> None:
        """Has the engines that share GPUs free their memory for the learners."""

    def generate(self, groups: list[list[Request]], temperature: float) -> list[Response]:
        """Returns the responses to all requests, in order. A group shares a prompt, and so a sampler."""
        self.sync()
        samplers, start = self.samplers, time.perf_counter()
        if len(groups) < samplers:
            groups = [[request] for group in groups for request in group]
        count = min(samplers, len(groups))
        shares = [[request for group in groups[first::count] for request in group] for first in range(count)]
        if self.engines:
            pending = self.engines.scatter(Sampler.generate, shares, temperature)
        else:
            pending = self.learners.scatter(Learner.generate, shares, temperature, self.stop_tokens)
        answers = [iter(share) for share in pending()]
        self.sampling += time.perf_counter() - start
        return [next(answers[index % count]) for index, group in enumerate(groups) for _ in group]

    def start_poll(self, added: list[dict[int, Request]], rounds: int) -> Pending[PollResult]:
        """Starts `Sampler.poll` on every sampler, with its own new requests."""
        if self.engines:
            pending = self.engines.scatter(Sampler.poll, added, rounds)
        else:
            pending = self.learners.scatter(Learner.poll, added, rounds, self.stop_tokens)

        def wait() -> list[PollResult]:
            results = pending()
            self.sampling += fmean(result.seconds for result in results)
            return results

        return wait

    def abort(self) -> list[dict[int, Response]]:
        return self.engines.run(Sampler.abort) if self.engines else self.learners.run(Learner.abort)
