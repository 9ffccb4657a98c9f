"""Starts the roles that a job needs on their slots: learners, critics and samplers."""

import copy
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Self

from torch import Tensor

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import BadInput
from clusterctl.runfolder import loopback
from clusterctl.runfolder.records import Metrics, note
from clusterctl.trainer.checkpoints import SavedCheckpoint
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.sampling import (
    Backend,
    EngineSpec,
    Sampler,
    transformers,
    vllm,
)
from clusterctl.trainer.workers import precision, restoring, same_base
from clusterctl.trainer.workers.actors import ActorGroup, Pending, Slots
from clusterctl.trainer.workers.learner import CRITIC, POLICY, REFERENCE, Learner, LossFunction, UpdateResult
from clusterctl.trainer.workers.memory_fit import MemoryFit
from clusterctl.trainer.workers.samplers import Samplers
from clusterctl.trainer.workers.weight_route import WeightRoute

FREE_SECONDS = 10  # for a GPU to get back the memory of an engine that was killed
BACKENDS: dict[str, Backend] = {"vllm": vllm, "transformers": transformers}  # in the order of preference


def choose_backend(job: PpoJob) -> Backend:
    wanted = job.rollout.backend
    reasons: list[str] = []
    for name in BACKENDS if wanted == "auto" else [wanted]:
        reason = BACKENDS[name].unusable(job)
        if reason is None:
            note(f"sampling with {name}" + "".join(f" ({reason})" for reason in reasons))
            return BACKENDS[name]
        reasons.append(f"not {name}: {reason}")
    raise BadInput(f'rollout.backend is "{wanted}", but it cannot run ({"; ".join(reasons)})')


class Workers(Samplers):
    """The learners and sampling engines of a job, as the driver sees them."""

    def __init__(
        self,
        job: PpoJob,
        slots: Slots,
        backend: Backend | None,
        stop_tokens: list[int],
        roles: list[str],
        loss: LossFunction,
        neighbours: Callable[[], object] = lambda: None,
        memory: MemoryFit | None = None,
    ) -> None:
        """`neighbours` waits until others on these GPUs have loaded."""
        super().__init__(job, backend, stop_tokens)
        self.memory = memory or MemoryFit(job, backend)
        shared = job.placement.mode == "shared"
        self.learners = self.critics = slots.start("learner", Learner, slots.learners)
        self.job = job = self.memory.choose_stage(self.learners)
        # Where each learner holds the whole policy, transformers samples from that, and no engine is started.
        embedded = shared and backend is transformers and job.train.zero_stage != 3
        self.sleeps = shared and not embedded and job.placement.device == "cuda"
        self.slots = slots
        self.stale = True  # the engines lack the current weights
        self._syncing = threading.Lock()

        if slots.critics and CRITIC in roles:
            self.critics = slots.start("critic", Learner, slots.critics)
        if backend and not embedded:
            self.engines = slots.start("sampler", backend.ENGINE, slots.engines)
        self.groups = list(dict.fromkeys(map(self.holder, roles)))  # of learners
        self._load_models(roles, loss, neighbours)
        self.base_digest = same_base.check(self.learners, self.engines) if job.model.quantization else None
        self.forward_pass, notes = self.learners.run(Learner.describe)[0]
        for text in notes:
            note(text)
        train = self.job.train.model_copy(update={"micro_tokens": self.memory.choose_pass(self.groups)})
        self.job = self.job.model_copy(update={"train": train})
        # Whether the sampler's log-probs equal the learners'. Where RoPE changes with the length they do not,
        # since a response's last tokens change the log-probs of its first.
        self.exact = embedded and self.dtype == "float32" and not self.forward_pass.alone
        if backend and self.engines:
            self.route = WeightRoute(job, backend, self.learners, self.engines)

    def _load_models(self, roles: list[str], loss: LossFunction, neighbours: Callable[[], object]) -> None:
        self.job, self.dtype = precision.construct_alike(self.job, self.groups, loss)
        loading = [neighbours]
        for group in self.groups:
            own = [role for role in roles if self.holder(role) is group]
            is_on_one_node = len({slot.node_id for slot in group.slots}) == 1
            ip = loopback.ADDRESS if is_on_one_node else group.slots[0].ip
            [port] = group.scatter(Learner.listen, [ip])()
            loading.append(group.start(Learner.load, ip, port, own))
        if self.backend and self.engines:
            spec = partial(EngineSpec, self.job, dtype=self.dtype, stop_tokens=self.stop_tokens)
            specs = [
                spec(i, sleeps=self.sleeps, backoff=self.memory.backoff.engine)
                for i in range(len(self.engines))
            ]
            if self.sleeps or self.job.train.park_frozen:
                # An engine takes the memory that the others leave, so only its imports overlap.
                loading += [
                    self.learners.start(Learner.release),
                    self.engines.scatter(Sampler.preload, specs),
                ]
                while loading:
                    loading.pop(0)()
                self.memory.choose_parking(self.learners)
            loading.append(self.engines.construct([partial(self.backend.ENGINE, spec) for spec in specs]))
            loading += [self.engines.start(Sampler.sleep)] if self.sleeps else []
        for wait in loading:
            wait()

    def holder(self, what: str) -> ActorGroup[Learner]:
        return self.critics if what == CRITIC else self.learners

    def start_forward(self, role: str, packs: list[list[Pack]]) -> Pending[list[Tensor]]:
        """Starts computing a role's log-probs, or the critic's values, for each rank's packs."""
        methods = {POLICY: Learner.logprobs, REFERENCE: Learner.reference_logprobs, CRITIC: Learner.values}
        return self.holder(role).scatter(methods[role], packs)

    def start_update(
        self, role: str, packs: list[list[Pack]], divisor: int, rate: float
    ) -> Pending[UpdateResult]:
        self.stale |= role == POLICY
        return self.holder(role).scatter(Learner.update, packs, role, divisor, rate)

    def sync(self) -> None:
        """Sends the policy's weights to the engines, unless they have them."""
        if self.engines and self.stale:
            with self._syncing:
                self.learners.run(Learner.release)
                self.engines.run(Sampler.begin_update)
                sent = self.learners.run(Learner.send_weights)
                self.engines.run(Sampler.end_update)
                self.route.check(sent)
                self.stale = False

    def take_over(self) -> Self:
        """Ends all sampling, and returns the learners for a last save. Other threads can no longer call them.

        It waits for a sync, since an engine that died within one would leave the ranks in a collective.
        """
        taken = copy.copy(self)
        sampling = (Learner.poll.__name__,)
        with self._syncing:
            groups = {group: group.take_over(cancelled=sampling) for group in self.groups}
        taken.groups = list(groups.values())
        taken.engines = None
        taken.learners, taken.critics = groups[self.learners], groups[self.critics]
        if self.engines:
            self.engines.kill()  # one that is busy or stuck would not go to sleep
            if self.sleeps:
                time.sleep(FREE_SECONDS)
        return taken

    def usage(self, seconds: float) -> Metrics:
        """Returns the learners' peak memory, each side's idle share of the seconds, and the sync's size."""
        peaks, busy = zip(*(rank for group in self.groups for rank in group.run(Learner.usage)), strict=True)
        idle = {"learners": fmean(busy)} | ({"samplers": self.sampling} if self.backend else {})
        shares = {f"idle/{side}": max(0.0, 1 - worked / seconds) for side, worked in idle.items()}
        synced = self.route.take_metrics() if self.engines else {}
        return {"memory/learner": max(peaks[: len(self.learners)]), **shares, **synced}

    def sleep_engines(self) -> None:
        if self.engines and self.sleeps and not self.stale:
            self.engines.run(Sampler.sleep)
            self.stale = True

    def restore(self, role: str, checkpoint: SavedCheckpoint) -> None:
        restoring.restore(self.holder(role), checkpoint, role)
        self.stale = True
