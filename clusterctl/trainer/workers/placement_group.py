"""Reserves a job's Ray placement group, and starts the job's actors in it.

It imports no torch, so that the driver can start the learners before it imports torch itself.
"""

import time
from functools import cached_property
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import loopback
from clusterctl.common.runfolder.records import note, progress
from clusterctl.trainer.workers import seats
from clusterctl.trainer.workers.actors import Actor, ActorGroup, ActorLost
from clusterctl.trainer.workers.gpu_shares import assign_cpus, assign_gpus
from clusterctl.trainer.workers.process import Member, WorkerProcess
from clusterctl.trainer.workers.slot import RoleSlots, Slot, locate

QUIET_WAIT_SECONDS = 15  # a longer wait for resources is noted in the log


class Slots:
    """The job's placement group, divided into a slot for each process."""

    def __init__(self, job: TrainJob) -> None:
        """Reserves the placement group, and waits until Ray has placed it."""
        self.job = job
        self.actors: list[Any] = []
        self.prestarted: dict[str, list[Any]] = {}  # the processes of `prestart`, by their group's name
        self._locating: dict[int, ray.ObjectRef] = {}  # for each bundle, the call that returns its Slot

        layout = job.placement
        self._seats = seats.of(layout)
        self._bundles = seats.bundles_to_request(layout, self._seats)
        strategy = "PACK" if layout.device == "cuda" else "SPREAD"
        nodes = [{"ray.io/node-id": seat["node"]} for seat in self._seats]
        self.group = ray.util.placement_group(self._bundles, strategy, bundle_label_selector=nodes or None)
        self._wait_until_placed()

    @property
    def learners(self) -> list[Slot]:
        return self._assigned.learners

    @property
    def critics(self) -> list[Slot]:
        return self._assigned.critics

    @property
    def engines(self) -> list[Slot]:
        return self._assigned.engines

    @cached_property
    def _assigned(self) -> RoleSlots:
        """Finds out where each bundle lies, and divides the bundles among the kinds of process."""
        layout = self.job.placement
        located = ray.get(self.locate(), timeout=layout.timeout)
        if layout.device == "cpu":
            return assign_cpus(located, layout)
        if self._seats:
            return seats.assign(located, self._seats, layout)
        return assign_gpus(located, layout)

    def locate(self) -> list[ray.ObjectRef]:
        """Returns a call for each bundle that yields its Slot. Starts a task where no call is under way."""
        task = ray.remote(locate)
        for index, resources in enumerate(self._bundles):
            if index in self._locating:
                continue
            in_bundle = task.options(
                num_cpus=self.job.placement.cpus,
                num_gpus=resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, index),
            )
            self._locating[index] = in_bundle.remote(index)
        return [self._locating[index] for index in sorted(self._locating)]

    def _wait_until_placed(self) -> None:
        timeout = self.job.placement.timeout
        needs = self._describe_needs()
        start = time.monotonic()
        is_announced = False
        while not self.group.wait(1):
            progress()  # this wait has a deadline of its own
            waited = time.monotonic() - start
            if waited > timeout:
                raise ActorLost(
                    f"{needs} did not come free within placement.timeout = {timeout:g} s; "
                    "see `clusterctl status` for nodes that are down or busy"
                )
            if not is_announced and waited > QUIET_WAIT_SECONDS:
                is_announced = True
                note(f"waiting up to {timeout:g} s for {needs}; a node may be down or busy")

    def _describe_needs(self) -> str:
        """Returns the bundles' total resources as text, such as "8 CPUs and 4 GPUs"."""
        needs = []
        for resource in self._bundles[0]:
            total = sum(bundle[resource] for bundle in self._bundles)
            needs.append(f"{total:g} {resource}s")
        return " and ".join(needs)

    def prestart(self, modules: list[str]) -> None:
        """Starts the learners and critics, which import these modules until `start` gives them their class.

        On CPUs a bundle's number decides its use, so these processes locate themselves, which saves a task.
        """
        layout = self.job.placement
        if layout.device == "cuda":
            assigned = self._assigned
        else:
            unlocated = [Slot(index, "", "", (), threads="") for index in range(len(layout.bundles()))]
            assigned = assign_cpus(unlocated, layout)

        for name, slots in (("learner", assigned.learners), ("critic", assigned.critics)):
            self.prestarted[name] = self._start_processes(name, slots)
            for actor, slot in zip(self.prestarted[name], slots, strict=True):
                if slot.bundle not in self._locating:
                    self._locating[slot.bundle] = actor.locate.remote(slot.bundle)
                actor.import_modules.remote(modules)  # a failure shows again when the class is built

    def start(self, name: str, kind: type[Actor], slots: list[Slot]) -> ActorGroup[Actor]:
        """Starts an actor of `kind` in each slot. Its constructor runs in `ActorGroup.construct`."""
        actors = self.prestarted.pop(name, None)
        if not actors:
            actors = self._start_processes(name, slots)

        job_nodes = {slot.node_id for slot in [*self.learners, *self.critics, *self.engines]}
        for rank, (actor, slot) in enumerate(zip(actors, slots, strict=True)):
            note(f"{name} {rank} is on {slot}")
            if len(job_nodes) == 1:
                actor.set_variables.remote(loopback.variables(self.job.env))

        members = [Member(actor, kind) for actor in actors]
        return ActorGroup(name, members, slots, self.job.train.timeout)

    def _start_processes(self, name: str, slots: list[Slot]) -> list[Any]:
        return [self._start_process(name, rank, slot) for rank, slot in enumerate(slots)]

    def _start_process(self, name: str, rank: int, slot: Slot) -> Any:
        """Starts a `WorkerProcess` in the slot's bundle, and returns Ray's handle on it."""
        # The placement group holds the resources. Ray's own assignment cannot share GPUs between actors.
        variables = {
            "OMP_NUM_THREADS": slot.threads,
            "CUDA_VISIBLE_DEVICES": ",".join(slot.gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "DS_ACCELERATOR": self.job.placement.device or "cpu",
        }
        options: dict[str, Any] = {
            "num_cpus": 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, slot.bundle),
        }
        if slot.gpus:  # on CPUs nothing reads the variables before torch does
            options["runtime_env"] = {"env_vars": variables}
        if not slot.threads:  # Ray then sets the variable, as it does for the task of `locate`
            del variables["OMP_NUM_THREADS"]
            options["num_cpus"] = self.job.placement.cpus

        # Ray puts the class's name before each line that the actor logs.
        named_class = type(name.title().replace(" ", ""), (WorkerProcess,), {})
        actor = ray.remote(named_class).options(**options).remote(variables, f"{name} {rank}")
        self.actors.append(actor)
        return actor

    def clear(self) -> None:
        """Kills the actors, and keeps the placement group for new ones."""
        while self.actors:
            ray.kill(self.actors.pop())
