"""Lists the ways to divide a cluster's GPUs among a job's learners, sampling engines and critics."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from clusterctl.common.config.placement import On
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import builtin, layout_search
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.selectors import GpuSet, select

FIRST_FOR_VLLM = 7.5  # the compute capability of the oldest GPUs that vLLM's wheels run on
NOWHERE = GpuSet([])


class Roles(NamedTuple):
    """One assignment of GPUs to the learners, engines and critics, with its `placement.mode`."""

    learners: GpuSet
    engines: GpuSet
    critics: GpuSet
    mode: str


class Choices:
    """Lists and explains the GPU assignments for the roles that have no `[placement.on]` selector."""

    def __init__(self, job: TrainJob, capacity: ClusterCapacity) -> None:
        self._job = job
        self._capacity = capacity
        wanted = job.placement
        self._on_gpus = builtin.least_layout(wanted, capacity.nodes).device == "cuda"
        self._all = GpuSet.all_of(capacity.nodes, self._on_gpus)
        self.given = {
            role: select(f"placement.on.{role}", selector, capacity, self._on_gpus)
            for role, selector in wanted.on.given.items()
        }
        self.kinds = self._kinds_of(self._all)
        self._mode = None if wanted.leaves_out("mode") else wanted.mode

    def ways(self) -> Iterator[Roles]:
        """Yields the possible assignments of GPUs to roles, the best first. There is always at least one."""
        if not self._job.kind.trains:
            sets = [self.given["engines"]] if self.given else [*self._engine_sets(self._all), self._all]
            for engines in sets:
                yield Roles(NOWHERE, engines, NOWHERE, "shared")
            return
        for learners in self._learner_sets():
            for critics in self._critic_sets(learners):
                for engines, mode in self._engines_beside(learners, critics):
                    yield Roles(learners, engines, critics, mode)

    def _kinds_of(self, gpus: GpuSet) -> list[GpuSet]:
        """Groups GPUs by model and memory size, and returns the groups with the best for training first.

        The model or the memory is compared only if it is known for every GPU of the cluster.
        """
        models_known = all(gpu.model for gpu in self._all.gpus)
        memory_known = all(gpu.memory for gpu in self._all.gpus)

        def kind(gpu: Gpu) -> tuple[str, int]:
            model = gpu.model if models_known else ""
            # Sizes are compared roughly, since ECC takes a little of the memory.
            size_class = round(2 * math.log2(gpu.memory or 1)) if memory_known else 0
            return model, size_class

        def alike(wanted: tuple[str, int]) -> GpuSet:
            return gpus.where(lambda _, gpu: kind(gpu) == wanted)

        def merit(group: GpuSet) -> tuple[bool, int, int, float]:
            gpu = group.gpus[0]
            has_precision = not (gpu.lacks_bf16 and self._job.train.precision == "bf16")
            return has_precision, len(group), kind(gpu)[1], gpu.capability or 0

        kinds = dict.fromkeys(kind(gpu) for gpu in gpus.gpus)
        groups = [alike(wanted) for wanted in kinds]
        return sorted(groups, key=merit, reverse=True)

    def _learner_sets(self) -> list[GpuSet]:
        """Returns the sets of GPUs to try for the learners. Sets of one GPU model come before mixed sets."""
        if "learners" in self.given:
            return [self.given["learners"]]
        engines = self.given.get("engines", NOWHERE)
        free = self._all - self.given.get("critics", NOWHERE)
        if engines and self._mode == "shared":
            return [engines, engines | free]
        apart = free - engines
        sets = [*self._kinds_of(apart), apart, engines, free, self._all]
        distinct = {tuple(gpus.locations): gpus for gpus in sets if gpus}
        return list(distinct.values())

    def _critic_sets(self, learners: GpuSet) -> list[GpuSet]:
        """Returns the sets of GPUs to try for the critics, once the learners' GPUs are chosen."""
        if "critics" in self.given or not self._job.placement.critics:
            return [self.given.get("critics", NOWHERE)]
        spare = self._all - learners - self.given.get("engines", NOWHERE)
        sets = [learners, *self._kinds_of(spare)]
        if spare:
            sets.append(learners | spare)
        return sets

    def _engines_beside(self, learners: GpuSet, critics: GpuSet) -> Iterator[tuple[GpuSet, str]]:
        """Yields the GPUs and `placement.mode` to try for the engines, once the other roles have GPUs."""
        if not self._job.kind.samples:
            yield NOWHERE, "shared"
            return
        engines = self.given.get("engines")
        if engines:
            yield engines, self._mode or ("split" if engines - learners else "shared")
            return
        shared = self._sampling(learners) or learners, "shared"
        if not self._mode and not self.given and self._job.placement.learners:
            yield shared  # a job that says how large it is does not take all other GPUs
        if self._mode == "split" or (not self._mode and len(self.kinds) > 1):
            for engines in self._engine_sets(self._all - learners - critics):
                yield engines, "split"
        if self._mode == "split":
            yield self._sampling(self._all) or self._all, "split"
        else:
            yield shared

    def _engine_sets(self, gpus: GpuSet) -> Iterator[GpuSet]:
        """Yields sets of GPUs for the sampling engines: first all that can sample, then ever fewer.

        Each step drops the GPUs with the least memory, since those may not hold the model.
        """
        gpus = self._sampling(gpus)
        needs_merged = self._without_adapter(gpus)
        if needs_merged:
            yield gpus  # this set fails with LoRA, unless the learners are in fp32 too
            gpus -= needs_merged
        for kind in sorted(self._kinds_of(gpus), key=lambda kind: _room_for_weights(kind.gpus[0])):
            yield gpus
            gpus -= kind

    def _sampling(self, gpus: GpuSet) -> GpuSet:
        """Returns the GPUs that the job's sampling back end supports. vLLM does not run on old GPUs."""
        old = gpus.where(_is_old)
        return gpus - old if old and self._uses_vllm else gpus

    @cached_property
    def _uses_vllm(self) -> bool:
        """Whether the job will sample with vLLM.

        Without a live cluster to ask, vLLM is assumed, unless the runtime is a preset and a GPU is too old
        for vLLM.
        """
        if not self._job.kind.samples:
            return False
        backend = self._job.sampling.rollout.backend
        if backend != "auto":
            return backend == "vllm"
        if self._capacity.installed:
            return self._capacity.installed("vllm") is not None
        runtime = self._capacity.inventory.runtime
        is_own = runtime.python or runtime.activate or runtime.image or runtime.packages
        return bool(is_own or not self._all.where(_is_old))

    def with_leftovers(self, roles: Roles, plan: Plan) -> Roles | None:
        """Returns an assignment in which the engines also get the GPUs that the learners leave idle.

        Returns None if too few are idle, or the user has fixed the layout.
        """
        assert plan.launch and isinstance(plan.launch.job, TrainJob)
        layout = plan.launch.job.placement
        is_open = not self.given and not self._job.placement.engines
        taken = (layout.learners or 0) + layout.critics
        if (
            is_open
            and roles.mode == "split"
            and taken + layout.tensor_parallel <= len(roles.learners | roles.critics)
        ):
            return roles._replace(engines=roles.engines | self._sampling(roles.learners))
        return None

    def job_with(self, roles: Roles) -> TrainJob:
        """Returns a copy of the job whose `[placement]` and precision follow from this assignment of GPUs."""
        job = self._job
        locations = {role: getattr(roles, role).locations or None for role in On.model_fields}
        changes: dict[str, Any] = {"on": On(**locations)}
        if roles.mode != job.placement.mode:
            changes["mode"] = roles.mode
        if roles.critics and not job.placement.critics:
            own = len(roles.critics - roles.learners - roles.engines) or len(roles.critics) // 2
            changes["critics"] = layout_search.counts(None, own, job.batch)[0]
        train = job.train.model_copy(update={"precision": "fp32"}) if self._needs_fp32(roles) else job.train
        return job.model_copy(update={"placement": job.placement.model_copy(update=changes), "train": train})

    def _needs_fp32(self, roles: Roles) -> bool:
        """Whether the job must train in fp32: its precision is "auto" and a training GPU lacks bf16."""
        training = roles.learners | roles.critics
        return self._job.train.precision == "auto" and any(gpu.lacks_bf16 for gpu in training.gpus)

    def notes(self, roles: Roles, passed_over: Roles) -> list[str]:
        """Returns notes that explain the chosen GPU assignment. `passed_over` is the first one tried."""
        found = []
        for role in On.model_fields:
            gpus = getattr(roles, role)
            if gpus:
                found.append(f"{role} on {gpus if self._on_gpus else gpus.node_names}")
        if not self.given:
            found.insert(
                0, "the GPUs are not alike, so they are chosen by model; [placement.on] names others"
            )
        if passed_over.learners.locations != roles.learners.locations:
            found.append(f"no learners on {passed_over.learners}, where the job does not fit as well")
        if roles.mode != self._job.placement.mode:
            found.append(
                f'placement.mode = "{roles.mode}", since the engines have GPUs or nodes of their own'
            )
        if self._needs_fp32(roles):
            found.append('train.precision = "fp32" for all learners, since a GPU that may train has no bf16')
        elif self._job.train.precision != "fp32" and any(gpu.lacks_bf16 for gpu in roles.engines.gpus):
            found.append("engines on GPUs without bf16 sample in fp32")
        slow = (roles.learners | roles.critics).where(lambda _, gpu: gpu.lacks_bf16)
        if slow and self._job.train.precision == "bf16":
            found.append(f'train.precision is "bf16", which is only emulated, and slow, on {slow}')
        if roles.engines:
            old = self._all - self._sampling(self._all) - roles.learners - roles.engines
            if old:
                found.append(f"too old for vLLM, so not used: {old}")
        return found

    def problems(self, roles: Roles) -> list[str]:
        """Returns the reasons why the engines cannot sample on the GPUs that were assigned to them.

        If all GPUs of the cluster are alike and too old, vLLM is left to report that.
        """
        old = roles.engines - self._sampling(roles.engines)
        if old and len(self.kinds) > 1:
            return [
                f"vLLM's wheels need a compute capability of {FIRST_FOR_VLLM}, and will not start on {old}; "
                'name other GPUs in placement.on.engines, or set rollout.backend = "transformers"'
            ]
        if self._needs_fp32(roles):
            return []

        needs_merged = self._without_adapter(roles.engines)
        if needs_merged:
            return [
                f"with LoRA, vLLM needs merged weights on GPUs without bf16 ({needs_merged}), and takes the "
                "adapter on the others; name one kind in placement.on.engines, or set "
                'train.precision = "fp32"'
            ]
        return []

    def _without_adapter(self, engines: GpuSet) -> GpuSet:
        """Returns the engines' GPUs that need merged LoRA weights while the others take the adapter."""
        train = self._job.train
        plain = engines.where(lambda _, gpu: gpu.lacks_bf16)
        differ = train.lora_rank and train.precision != "fp32" and 0 < len(plain) < len(engines)
        return plain if differ and self._uses_vllm else NOWHERE


def _is_old(_: Capacity, gpu: Gpu) -> bool:
    """Whether a GPU is known to be too old for vLLM."""
    return (gpu.capability or FIRST_FOR_VLLM) < FIRST_FOR_VLLM


def _room_for_weights(gpu: Gpu) -> float:
    """Returns a GPU's memory for ranking: halved without bf16, since fp32 weights are twice as large."""
    memory = gpu.memory or 0
    return memory / 2 if gpu.lacks_bf16 else memory
