"""Reserves a Ray placement group, starts plain classes as actors in it, and calls them with a deadline.

It imports no torch, so that the driver can start the learners before it imports that itself.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.runfolder import loopback
from clusterctl.runfolder.records import note, progress
from clusterctl.trainer.workers import seats
from clusterctl.trainer.workers.gpu_shares import assign_cpus, assign_gpus
from clusterctl.trainer.workers.process import Member, WorkerProcess
from clusterctl.trainer.workers.slot import RoleSlots, Slot, locate

if TYPE_CHECKING:
    from clusterctl.trainer.sampling import Method, P

Actor = TypeVar("Actor")
Item = TypeVar("Item")
R = TypeVar("R")
Pending = Callable[[], list[R]]  # waits for a call, and returns each member's result
PATIENCE = 15  # seconds before a wait is announced


class ActorLost(Exception):
    """A worker or a node is gone or stuck. Another try may help."""


class OutOfMemory(Error):
    """A worker's GPU is full. Another try helps only with smaller passes or a smaller engine."""

    def __init__(self, message: str, passes: bool = True, engine: bool = False) -> None:
        super().__init__(message)
        self.passes, self.engine = passes, engine  # which of the two may help


@dataclass(eq=False)
class ActorCall(Generic[R]):
    """A call to one member of a group."""

    index: int  # of the member
    result: Callable[[], R]  # waits for it
    reference: Any = None  # Ray's


class Stored(NamedTuple, Generic[R]):
    """A result in its node's object store."""

    reference: Any  # an actor that is given this as an argument gets the result
    fetch: Callable[[], R]


class ActorGroup(Generic[Actor]):
    """Actors of one class, which are called together: `learners.run(Learner.listen, ip)`."""

    def __init__(self, name: str, members: list[Any], slots: list[Slot], timeout: float) -> None:
        self.name = name
        self.members = members
        self.slots = slots
        self.timeout = timeout
        self._unfinished: dict[ray.ObjectRef, str] = {}  # the method of each call that no wait has seen end
        self._submitting = threading.Lock()  # a call reaches all members or none
        self._is_retired = False

    def __len__(self) -> int:
        return len(self.members)

    def construct(self, constructors: Sequence[partial[Actor]]) -> Pending[None]:
        """Starts building each member, from the positional arguments of its own `partial`."""
        return self.submit("construct", each=[constructor.args for constructor in constructors])

    def start(self, method: Method[Actor, P, R], *args: P.args, **named: P.kwargs) -> Pending[R]:
        """Starts the same call on every member."""
        return self.submit(method.__name__, *args, each=None, **named)

    def run(self, method: Method[Actor, P, R], *args: P.args, **named: P.kwargs) -> list[R]:
        return self.start(method, *args, **named)()

    def scatter(
        self,
        method: Callable[Concatenate[Actor, Item, P], R],
        items: Sequence[Item],
        *args: P.args,
        **named: P.kwargs,
    ) -> Pending[R]:
        """Starts a call on the first `len(items)` members. Each gets its own item as the first argument."""
        return self.submit(method.__name__, *args, each=items, **named)

    def submit(
        self, method: str, *args: Any, each: Sequence[Any] | None = None, **named: Any
    ) -> Pending[Any]:
        """The untyped form of `start`, and with `each` of `scatter`."""
        own = [(item,) for item in each] if each is not None else [()] * len(self)
        calls = self._send(method, self.members, [(*first, *args) for first in own], named)
        return lambda: self._wait(method, calls)

    def start_one(
        self, member: int, method: Method[Actor, P, R], *args: P.args, **named: P.kwargs
    ) -> ActorCall[R]:
        """Starts a call on one member alone."""
        name = method.__name__
        calls = self._send(name, [self.members[member]], [args], named)
        return ActorCall(member, lambda: self._wait(name, calls, member)[0], calls[0])

    def first_done(self, calls: Sequence[ActorCall[R]]) -> ActorCall[R]:
        """Waits until any of the calls has ended, and returns it."""
        references = [call.reference for call in calls]
        ready, _ = ray.wait(references, timeout=self.timeout, fetch_local=False)
        if not ready:
            raise ActorLost(
                f"no {self.name} answered within train.timeout = {self.timeout:g} s; "
                "raise it if this work does take longer"
            )
        return calls[references.index(ready[0])]

    def _send(
        self, method: str, members: list[Any], each: list[tuple[Any, ...]], named: dict[str, Any]
    ) -> list[ray.ObjectRef]:
        with self._submitting:
            if self._is_retired:
                raise ActorLost(f"each {self.name} has been taken for a save")
            pairs = zip(members, each, strict=False)
            calls = [getattr(member, method).remote(*args, **named) for member, args in pairs]
            self._unfinished |= dict.fromkeys(calls, method)
        return calls

    def take_over(self, cancelled: Collection[str]) -> ActorGroup[Actor]:
        """Returns the actors as a new group, and refuses any further call of this one.

        Calls of the `cancelled` methods, which must have no collective, are cancelled. The others finish.
        """
        with self._submitting:
            self._is_retired = True
        for call, method in self._unfinished.copy().items():
            if method in cancelled:
                ray.cancel(call)
        return ActorGroup(self.name, self.members, self.slots, self.timeout)

    def kill(self) -> None:
        for member in self.members:
            ray.kill(member.actor)

    def call(self, method: str, *args: Any, each: Sequence[Any] | None = None) -> list[Any]:
        return self.submit(method, *args, each=each)()

    def start_stored(self, method: Callable[[Actor], tuple[None, R]]) -> Pending[Stored[R]]:
        """Like `start`, but each result stays in its node's object store."""
        name = method.__name__
        calls = [getattr(member, name).options(num_returns=2).remote() for member in self.members]

        def fetch(index: int, result: ray.ObjectRef) -> R:
            return self._wait(name, [result], index)[0]

        def wait() -> list[Stored[R]]:
            self._wait(name, [ended for ended, _ in calls])
            return [Stored(result, partial(fetch, index, result)) for index, (_, result) in enumerate(calls)]

        return wait

    def beside_driver(self) -> list[int]:
        """Returns the members on this process's node."""
        here = ray.get_runtime_context().get_node_id()
        return [index for index, slot in enumerate(self.slots) if slot.node_id == here]

    def store_bytes(self) -> float:
        """Returns how much the nodes' object stores can hold, if each member puts as much there."""
        sizes = {node["NodeID"]: node["Resources"].get("object_store_memory", 0) for node in ray.nodes()}
        members = Counter(slot.node_id for slot in self.slots)
        return len(self) * min(sizes[node] / count for node, count in members.items())

    @staticmethod
    def share(value: Any) -> Any:
        """Puts a large argument in Ray's object store, once for all members."""
        return ray.put(value)

    def _wait(self, method: str, calls: list[ray.ObjectRef], first: int = 0) -> list[Any]:
        """The first failure ends the wait, since the others may be waiting for the one that failed."""
        deadline = time.monotonic() + self.timeout
        results = {}
        while waiting := [call for call in calls if call not in results]:
            ready, _ = ray.wait(waiting, timeout=max(0, deadline - time.monotonic()), fetch_local=False)
            index = calls.index((ready or waiting)[0])
            who = f"{self.name} {first + index} on {self.slots[first + index]}"
            try:
                results[calls[index]] = ray.get(calls[index], timeout=max(0, deadline - time.monotonic()))
            except ray.exceptions.RayTaskError as error:
                raise _explain(error, self.name, who) from None
            except ray.exceptions.GetTimeoutError:
                raise ActorLost(
                    f"{who} did not finish `{method}` within train.timeout = {self.timeout:g} s; "
                    "raise it if this work does take longer"
                ) from None
            except ray.exceptions.RayError as error:
                raise ActorLost(f"{who} was lost: {error}") from None
            self._unfinished.pop(calls[index], None)
            progress()
        return [results[call] for call in calls]


def _explain(error: ray.exceptions.RayTaskError, role: str, who: str) -> Exception:
    """Returns the error to raise for an actor of `role` that failed. `who` names the actor in messages."""
    from clusterctl.trainer.sampling.plain import EngineFailed

    cause = error.cause
    if isinstance(cause, Error):
        return Error(f"{who}: {cause}")
    first_line = str(cause).strip().partition("\n")[0]
    of_engine = isinstance(cause, EngineFailed)  # then `who` has only passed it on
    summary = first_line if of_engine else f"{type(cause).__name__}: {first_line}"
    if type(cause).__name__ == "OutOfMemoryError" or "out of memory" in str(cause):
        return OutOfMemory(
            f"{'a sampler' if of_engine else who} ran out of memory ({summary}); lower train.micro_tokens or "
            "rollout.gpu_memory_utilization, or use train.zero_stage = 3, train.offload or train.lora_rank",
            passes=not (of_engine or role == "sampler"),
            engine=of_engine or role not in ("learner", "critic", "learner writer", "critic writer"),
        )
    if of_engine:
        return ActorLost(summary)
    print(error, flush=True)  # with its traceback
    return ActorLost(f"{who} failed with {summary}")


class Slots:
    """The job's placement group, divided into a slot for each process."""

    def __init__(self, job: PpoJob) -> None:
        self.job = job
        self.actors: list[Any] = []
        self.early: dict[str, list[Any]] = {}  # the processes of `prestart`, by their role
        layout = job.placement
        self._seats = seats.of(layout)
        self._bundles = seats.asked_of_ray(layout, self._seats)
        strategy = "PACK" if layout.device == "cuda" else "SPREAD"
        nodes = [{"ray.io/node-id": seat["node"]} for seat in self._seats]
        self.group = ray.util.placement_group(self._bundles, strategy, bundle_label_selector=nodes or None)
        self._wait_for_room(self._bundles)
        self._locating: dict[int, ray.ObjectRef] = {}  # a Slot for each bundle

    @property
    def learners(self) -> list[Slot]:
        return self._roles[0]

    @property
    def critics(self) -> list[Slot]:
        return self._roles[1]

    @property
    def engines(self) -> list[Slot]:
        return self._roles[2]

    @cached_property
    def _roles(self) -> RoleSlots:
        layout = self.job.placement
        located = ray.get(self.locate(), timeout=layout.timeout)
        if layout.device == "cpu":
            return assign_cpus(located, layout)
        return seats.assign(located, self._seats, layout) if self._seats else assign_gpus(located, layout)

    def locate(self) -> list[ray.ObjectRef]:
        """Starts a task in each bundle that no process has been asked about."""
        layout = self.job.placement
        task = ray.remote(locate)
        for index, held in enumerate(self._bundles):
            if index not in self._locating:
                options = {"num_cpus": layout.cpus, "num_gpus": held.get("GPU", 0), **self._in(index)}
                self._locating[index] = task.options(**options).remote(index)
        return [call for _, call in sorted(self._locating.items())]

    def _wait_for_room(self, bundles: list[dict[str, float]]) -> None:
        timeout = self.job.placement.timeout
        needs = " and ".join(f"{sum(bundle[key] for bundle in bundles):g} {key}s" for key in bundles[0])
        start = time.monotonic()
        announced = False
        while not self.group.wait(1):
            progress()  # this wait has a deadline of its own
            if time.monotonic() - start > timeout:
                raise ActorLost(
                    f"{needs} did not come free within placement.timeout = {timeout:g} s; "
                    "see `clusterctl status` for nodes that are down or busy"
                )
            if not announced and time.monotonic() - start > PATIENCE:
                announced = True
                note(f"waiting up to {timeout:g} s for {needs}; a node may be down or busy")

    def _in(self, bundle: int) -> dict[str, Any]:
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, bundle)}

    def prestart(self, modules: list[str]) -> None:
        """Starts the learners and critics, which import these modules until `start` gives them their class.

        On CPUs a bundle's number decides its role, so these processes locate themselves, which saves a task.
        """
        layout = self.job.placement
        unlocated = [Slot(index, "", "", (), threads="") for index in range(len(layout.bundles()))]
        learners, critics, _ = self._roles if layout.device == "cuda" else assign_cpus(unlocated, layout)
        for name, slots in (("learner", learners), ("critic", critics)):
            self.early[name] = [self._process(name, *pair) for pair in enumerate(slots)]
            for actor, slot in zip(self.early[name], slots, strict=True):
                if slot.bundle not in self._locating:
                    self._locating[slot.bundle] = actor.locate.remote(slot.bundle)
                actor.import_modules.remote(modules)  # a failure shows again when the class is built

    def start(self, name: str, kind: type[Actor], slots: list[Slot]) -> ActorGroup[Actor]:
        """Starts an actor of `kind` in each slot. Its constructor runs in `ActorGroup.construct`."""
        actors = self.early.pop(name, None) or [self._process(name, *pair) for pair in enumerate(slots)]
        is_on_one_node = len({slot.node_id for role in self._roles for slot in role}) == 1
        for rank, (actor, slot) in enumerate(zip(actors, slots, strict=True)):
            note(f"{name} {rank} is on {slot}")
            if is_on_one_node:
                actor.set_variables.remote(loopback.variables(self.job.env))
        return ActorGroup(name, [Member(actor, kind) for actor in actors], slots, self.job.train.timeout)

    def _process(self, name: str, rank: int, slot: Slot) -> Any:
        # The placement group holds the resources. Ray's own assignment cannot share GPUs between actors.
        variables = {
            "OMP_NUM_THREADS": slot.threads,
            "CUDA_VISIBLE_DEVICES": ",".join(slot.gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "DS_ACCELERATOR": self.job.placement.device or "cpu",
        }
        options: dict[str, Any] = {"num_cpus": 0, **self._in(slot.bundle)}
        if slot.gpus:  # on CPUs nothing reads them before torch
            options["runtime_env"] = {"env_vars": variables}
        if not slot.threads:  # Ray then sets it, as for the task of `locate`
            del variables["OMP_NUM_THREADS"]
            options["num_cpus"] = self.job.placement.cpus
        named = type(name.title().replace(" ", ""), (WorkerProcess,), {})  # names its lines in the log
        self.actors.append(ray.remote(named).options(**options).remote(variables, f"{name} {rank}"))
        return self.actors[-1]

    def clear(self) -> None:
        """Ends the actors, and keeps the slots for others."""
        while self.actors:
            ray.kill(self.actors.pop())
