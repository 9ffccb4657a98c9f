"""Calls a group of Ray actors with a deadline, and turns their failures into our own errors.

It imports no torch, so that the driver can start the learners before it imports torch itself.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, TypeVar

import ray

from clusterctl.common.runfolder.records import progress
from clusterctl.errors import Error
from clusterctl.trainer.workers.slot import Slot

if TYPE_CHECKING:
    from clusterctl.trainer.sampling import Method, P

Actor = TypeVar("Actor")
Item = TypeVar("Item")
R = TypeVar("R")
Pending = Callable[[], list[R]]  # waits for a call, and returns each member's result
LEARNER_GROUPS = ("learner", "critic", "learner writer", "critic writer")  # no engine runs in these


class ActorLost(Exception):
    """A worker or a node is gone or stuck. A retry of the run may help."""


class OutOfMemory(Error):
    """A worker's GPU is full. A retry helps only with smaller passes or a smaller engine."""

    def __init__(self, message: str, passes: bool = True, engine: bool = False) -> None:
        super().__init__(message)
        self.passes = passes  # whether smaller passes may help
        self.engine = engine  # whether a smaller engine may help


@dataclass(eq=False)
class ActorCall(Generic[R]):
    """A call to one member of a group."""

    index: int  # of the member
    result: Callable[[], R]  # waits for the call, and returns its result
    reference: Any = None  # Ray's ObjectRef of the call


class StoredResult(NamedTuple, Generic[R]):
    """The result of a call, left in the object store of the node that made it."""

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
        """Makes the same call on every member, and returns their results."""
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
        """Starts a call by the method's name: as `scatter` does if `each` is given, else as `start`."""
        arguments = [args] * len(self)
        if each is not None:
            arguments = [(item, *args) for item in each]
        calls = self._send(method, self.members, arguments, named)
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
        """Sends a call to as many members as `each` has tuples of arguments."""
        calls = []
        with self._submitting:
            if self._is_retired:
                raise ActorLost(f"the {self.name}s take no more calls, since they are writing a last save")
            for member, args in zip(members, each, strict=False):
                calls.append(getattr(member, method).remote(*args, **named))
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
        """Makes a call by the method's name, and returns the members' results."""
        return self.submit(method, *args, each=each)()

    def start_stored(self, method: Callable[[Actor], tuple[None, R]]) -> Pending[StoredResult[R]]:
        """Starts a call on every member, and leaves each result in its node's object store.

        The method returns `(None, result)`. Waiting for the None shows that it has ended, with no transfer.
        """
        name = method.__name__
        calls = [getattr(member, name).options(num_returns=2).remote() for member in self.members]

        def fetch(index: int, result: ray.ObjectRef) -> R:
            return self._wait(name, [result], index)[0]

        def wait() -> list[StoredResult[R]]:
            self._wait(name, [ended for ended, _ in calls])
            return [
                StoredResult(result, partial(fetch, index, result)) for index, (_, result) in enumerate(calls)
            ]

        return wait

    def beside_driver(self) -> list[int]:
        """Returns the indices of the members that run on the driver's node."""
        here = ray.get_runtime_context().get_node_id()
        return [index for index, slot in enumerate(self.slots) if slot.node_id == here]

    def store_bytes(self) -> float:
        """Returns how many bytes the nodes' object stores can hold, if each member puts as much there."""
        sizes = {node["NodeID"]: node["Resources"].get("object_store_memory", 0) for node in ray.nodes()}
        members_on = Counter(slot.node_id for slot in self.slots)
        smallest_share = min(sizes[node] / count for node, count in members_on.items())
        return len(self) * smallest_share

    @staticmethod
    def share(value: Any) -> Any:
        """Puts a large argument in Ray's object store, once for all members."""
        return ray.put(value)

    def _wait(self, method: str, calls: list[ray.ObjectRef], first_member: int = 0) -> list[Any]:
        """Waits for the calls of consecutive members, and returns their results in order.

        The first failure ends the wait, since the other members may be waiting for the one that failed.
        """
        deadline = time.monotonic() + self.timeout
        results = {}
        waiting = list(calls)
        while waiting:
            ready, _ = ray.wait(waiting, timeout=_seconds_until(deadline), fetch_local=False)
            call = ready[0] if ready else waiting[0]  # with none ready, `_result` raises for the timeout
            member = first_member + calls.index(call)
            results[call] = self._result(method, call, member, deadline)
            waiting.remove(call)
            self._unfinished.pop(call, None)
            progress()
        return [results[call] for call in calls]

    def _result(self, method: str, call: ray.ObjectRef, member: int, deadline: float) -> Any:
        """Returns the result of one member's call, or raises an error that names the member."""
        who = f"{self.name} {member} on {self.slots[member]}"
        try:
            return ray.get(call, timeout=_seconds_until(deadline))
        except ray.exceptions.RayTaskError as error:
            raise _explain(error, self.name, who) from None
        except ray.exceptions.GetTimeoutError:
            raise ActorLost(
                f"{who} did not finish `{method}` within train.timeout = {self.timeout:g} s; "
                "raise it if this work does take longer"
            ) from None
        except ray.exceptions.RayError as error:
            raise ActorLost(f"{who} was lost: {error}") from None


def _seconds_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


def _explain(error: ray.exceptions.RayTaskError, group_name: str, who: str) -> Exception:
    """Returns the error for the driver to raise when an actor has failed. `who` names it in messages."""
    from clusterctl.trainer.sampling.ray_transfer import EngineFailed

    cause = error.cause
    if isinstance(cause, Error):
        return Error(f"{who}: {cause}")

    first_line = str(cause).strip().partition("\n")[0]
    is_from_engine = isinstance(cause, EngineFailed)  # then `who` has only passed the error on
    summary = first_line if is_from_engine else f"{type(cause).__name__}: {first_line}"

    if type(cause).__name__ == "OutOfMemoryError" or "out of memory" in str(cause):
        subject = "a sampler" if is_from_engine else who
        in_sampler = is_from_engine or group_name == "sampler"
        in_learner = not is_from_engine and group_name in LEARNER_GROUPS
        return OutOfMemory(
            f"{subject} ran out of memory ({summary}); lower train.micro_tokens or "
            "rollout.gpu_memory_utilization, or use train.zero_stage = 3, train.offload or train.lora_rank",
            passes=not in_sampler,
            engine=not in_learner,
        )
    if is_from_engine:
        return ActorLost(summary)
    print(error, flush=True)  # with its traceback
    return ActorLost(f"{who} failed with {summary}")
