"""Starts a job's learners, critics and samplers, and sends each role's work to the group that holds it."""

import copy
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Self

from torch import Tensor

from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.common.runfolder import loopback
from clusterctl.common.runfolder.records import Metrics, note
from clusterctl.errors import BadInput
from clusterctl.trainer.checkpoints import SavedCheckpoint
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.sampling import Backend, EngineSpec, Sampler, transformers, vllm
from clusterctl.trainer.workers import precision, restoring, same_base
from clusterctl.trainer.workers.actors import ActorGroup, Pending
from clusterctl.trainer.workers.learner import Learner, LossFunction, UpdateResult
from clusterctl.trainer.workers.learner_files import EXPORTS
from clusterctl.trainer.workers.memory_fit import MemoryFit
from clusterctl.trainer.workers.placement_group import Slots
from clusterctl.trainer.workers.role_table import role_named, roles_named
from clusterctl.trainer.workers.samplers import Samplers
from clusterctl.trainer.workers.weight_route import WeightRoute

FREE_SECONDS = 10  # for a GPU to get back the memory of an engine that was killed
BACKENDS: dict[str, Backend] = {"vllm": vllm, "transformers": transformers}  # in the order of preference


def choose_backend(job: SamplingJob) -> Backend:
    """Returns the back end that `rollout.backend` names, or for "auto" the first that can run the job."""
    wanted = job.rollout.backend
    candidates: list[str] = list(BACKENDS) if wanted == "auto" else [wanted]
    reasons: list[str] = []
    for name in candidates:
        reason = BACKENDS[name].why_unusable(job)
        if reason is None:
            passed_over = "".join(f" ({earlier})" for earlier in reasons)
            note(f"sampling with {name}{passed_over}")
            return BACKENDS[name]
        reasons.append(f"not {name}: {reason}")
    raise BadInput(f'rollout.backend is "{wanted}", but it cannot run ({"; ".join(reasons)})')


class Workers(Samplers):
    """The driver's handle on a job's learners and sampling engines."""

    def __init__(
        self,
        job: TrainJob,
        slots: Slots,
        backend: Backend | None,
        stop_tokens: list[int],
        roles: list[str],
        loss: LossFunction,
        neighbours: Callable[[], object] = lambda: None,
        memory: MemoryFit | None = None,
    ) -> None:
        """Starts the processes, and waits until the models of `roles` and the engines have loaded.

        `neighbours` waits until other processes on the same GPUs, such as a reward model, have loaded.
        """
        super().__init__(job, backend, stop_tokens)
        self.slots = slots
        self.memory = memory or MemoryFit(job, backend)
        self.stale = True  # the engines lack the current weights
        self._syncing = threading.Lock()

        self.learners = slots.start("learner", Learner, slots.learners)
        job = self.memory.choose_stage(self.learners, roles)
        self.job = job

        # Where each learner holds the whole policy, transformers samples from that, and no engine is started.
        is_shared = job.placement.mode == "shared"
        learners_sample = is_shared and backend is transformers and job.train.zero_stage != 3
        self.sleeps = is_shared and not learners_sample and job.placement.device == "cuda"

        self.critics = self.learners
        if slots.critics and any(role.on_critics for role in roles_named(roles)):
            self.critics = slots.start("critic", Learner, slots.critics)
        if backend and not learners_sample:
            self.engines = slots.start("sampler", backend.ENGINE, slots.engines)
        self.groups = list(dict.fromkeys(map(self.holder, roles)))  # the learners, and any separate critics
        self._load_models(roles, loss, neighbours)

        self.base_digest = same_base.check(self.learners, self.engines) if job.model.quantization else None
        policy_pass, notes = self.learners.run(Learner.describe)[0]
        for text in notes:
            note(text)
        self.forward_pass = self._common_forward_pass(policy_pass)
        self._choose_pass_size()

        # Whether the sampler's log-probs equal the learners'. Where RoPE changes with the length they do not,
        # since a response's last tokens change the log-probs of its first.
        self.exact = learners_sample and self.dtype == "float32" and not policy_pass.alone
        if backend and self.engines:
            self.route = WeightRoute(job.sampling, backend, self.learners, self.engines)

    def _load_models(self, roles: list[str], loss: LossFunction, neighbours: Callable[[], object]) -> None:
        """Loads the learners' models and the engines, at the same time where their memory allows it."""
        self.job, self.dtype = precision.construct_with_common_dtype(self.job, self.groups, loss)
        waits = [neighbours]
        for group in self.groups:
            held = [role for role in roles if self.holder(role) is group]
            waits.append(self._start_loading(group, held))

        if self.backend and self.engines:
            specs = [self._engine_spec(index) for index in range(len(self.engines))]
            if self.sleeps or self.job.train.park_frozen:
                # An engine takes the memory that the others leave, so only its imports overlap.
                waits.append(self.learners.start(Learner.release))
                waits.append(self.engines.scatter(Sampler.preload, specs))
                while waits:
                    wait = waits.pop(0)
                    wait()
                self.memory.choose_parking(self.learners)
            waits.append(self.engines.construct([partial(self.backend.ENGINE, spec) for spec in specs]))
            if self.sleeps:
                waits.append(self.engines.start(Sampler.sleep))

        for wait in waits:
            wait()

    def _start_loading(self, group: ActorGroup[Learner], roles: list[str]) -> Pending[None]:
        """Has a group's ranks meet at its rank 0, and start loading the models of these roles."""
        group.run(Learner.download, roles)
        is_on_one_node = len({slot.node_id for slot in group.slots}) == 1
        ip = loopback.ADDRESS if is_on_one_node else group.slots[0].ip
        [port] = group.scatter(Learner.listen, [ip])()
        return group.start(Learner.load, ip, port, roles)

    def _engine_spec(self, index: int) -> EngineSpec:
        return EngineSpec(
            self.job.sampling,
            index,
            dtype=self.dtype,
            stop_tokens=self.stop_tokens,
            sleeps=self.sleeps,
            backoff=self.memory.backoff.engine,
        )

    def _common_forward_pass(self, policy_pass: ForwardPass) -> ForwardPass:
        """Returns the forward pass for which batches are laid out.

        All roles get the same layout. So if one model cannot read packed sequences, none gets them.
        """
        if not policy_pass.packed:
            return policy_pass
        for group in self.groups:
            unpacked = group.run(Learner.unpacked_passes)[0]
            if unpacked:
                return unpacked[0]
        return policy_pass

    def _choose_pass_size(self) -> None:
        """Sets `train.micro_tokens` in the driver's job, by the memory that the learners have left."""
        micro_tokens = self.memory.choose_pass(self.groups)
        train = self.job.train.model_copy(update={"micro_tokens": micro_tokens})
        self.job = self.job.model_copy(update={"train": train})

    def holder(self, what: str) -> ActorGroup[Learner]:
        """Returns the group that holds a role, or one of the `learner_files.EXPORTS` of the policy."""
        if what in EXPORTS:
            return self.learners
        return self.critics if role_named(what).on_critics else self.learners

    def start_forward(self, role: str, packs: list[list[Pack]]) -> Pending[list[Tensor]]:
        """Starts computing a role's log-probs or scalars, for each rank's packs."""
        return self.holder(role).scatter(Learner.forward, packs, role)

    def start_update(
        self, role: str, packs: list[list[Pack]], divisor: int, rate: float
    ) -> Pending[UpdateResult]:
        """Starts one optimizer step of a trained role, on each rank's packs."""
        if role_named(role).sampled:
            self.stale = True
        return self.holder(role).scatter(Learner.update, packs, role, divisor, rate)

    def sync(self) -> None:
        """Sends the policy's weights to the engines, unless they have them."""
        if not self.engines or not self.stale:
            return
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
        with self._syncing:
            new_groups = {group: group.take_over(cancelled=[Learner.poll.__name__]) for group in self.groups}
        taken.groups = list(new_groups.values())
        taken.learners = new_groups[self.learners]
        taken.critics = new_groups[self.critics]
        taken.engines = None

        if self.engines:
            self.engines.kill()  # an engine that is busy or stuck would not go to sleep
            if self.sleeps:
                time.sleep(FREE_SECONDS)
        return taken

    def usage(self, seconds: float) -> Metrics:
        """Returns the metrics of a step that took `seconds`: peak memory, idle shares and the sync's size."""
        ranks = []
        for group in self.groups:
            ranks += group.run(Learner.usage)
        peaks, busy_seconds = zip(*ranks, strict=True)

        metrics: Metrics = {"memory/learner": max(peaks[: len(self.learners)])}
        metrics["idle/learners"] = max(0.0, 1 - fmean(busy_seconds) / seconds)
        if self.backend:
            metrics["idle/samplers"] = max(0.0, 1 - self.sampling / seconds)
        if self.engines:
            metrics |= self.route.take_metrics()
        return metrics

    def sleep_engines(self) -> None:
        if self.engines and self.sleeps and not self.stale:
            self.engines.run(Sampler.sleep)
            self.stale = True

    def restore(self, role: str, checkpoint: SavedCheckpoint) -> None:
        """Loads a trained role's weights and optimizer state from the checkpoint."""
        restoring.restore(self.holder(role), checkpoint, role)
        self.stale = True
