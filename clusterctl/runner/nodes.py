"""Calls functions of clusterctl.node on Ray's nodes."""

import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clusterctl import node
from clusterctl.common.runfolder.spec import NODE_LABEL
from clusterctl.node import Refusal
from clusterctl.node.files import copier
from clusterctl.node.files.copy_worker import CopyWorker

P = ParamSpec("P")
R = TypeVar("R")

HEAD = "node:__internal_head__"  # the resource that marks the head
CALL_SECONDS = 600
SLOWEST_DISK = 10e6  # bytes a second, for the deadline of a checksum
READS_AHEAD = 3  # of a copy from another node
START_SECONDS, SILENT_SECONDS = 120, 15  # for a CopyWorker's first answer, and for each later one
TRIES = 3
_LOST = (
    *(ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError),
    *(ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError),
)


def connect(address: str = "auto") -> None:
    """For a process that is no part of the job. Its tasks need no package, which Ray may have dropped."""
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray.cloudpickle.register_pickle_by_value(node)
    ray.init(address, log_to_driver=False, logging_level="error")


def name_of(found: dict[str, Any]) -> str:
    """The inventory's name for one of `ray.nodes()`. A node that was started by hand has only its address."""
    return found["Labels"].get(NODE_LABEL, found["NodeManagerAddress"])


def names() -> dict[str, str]:
    """Returns the name of each live node, by Ray's ID."""
    return {one["NodeID"]: name_of(one) for one in ray.nodes() if one["Alive"]}


def others() -> dict[str, str]:
    """Returns the name of each live node but this one, by Ray's ID."""
    here = ray.get_runtime_context().get_node_id()
    return {node_id: name for node_id, name in names().items() if node_id != here}


def head() -> str:
    return next(one["NodeID"] for one in ray.nodes() if one["Alive"] and HEAD in one["Resources"])


def lost() -> str:
    """Returns the names of the nodes that Ray has lost, and that have not come back."""
    known = ray.nodes()
    return " and ".join(sorted({*map(name_of, known)} - {name_of(one) for one in known if one["Alive"]}))


def pinned(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def remote(actor: Any, method: Callable[Concatenate[Any, P], object]) -> Callable[P, Any]:
    """`actor.METHOD.remote`, in a form that mypy checks: `remote(actor, CommandActor.send)(signal)`."""
    return getattr(actor, method.__name__).remote


def start(node_id: str, function: Callable[..., R], *args: Any) -> "ray.ObjectRef[R]":
    return ray.remote(function).options(**pinned(node_id), max_retries=0).remote(*args)


def on(node_id: str, size: int = 0) -> copier.Remote:
    """The copier's way to a node: `on(node_id)(files.tree)(path)`. A call has time to read `size` bytes."""
    return lambda function: partial(_worker(node_id).call, CALL_SECONDS + size / SLOWEST_DISK, function)


class Silent(ray.exceptions.RayError):
    def __str__(self) -> str:
        return "it did not answer in time"


class _Worker:
    """A node's CopyWorker. One that dies or freezes is replaced, so a function may be called twice."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._lock = threading.Lock()
        self._actor: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        for tries_left in reversed(range(TRIES)):
            actor = None
            try:
                actor = self._started()
                return _result(actor, actor.call.remote(function, *args), seconds)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, OSError | Refusal) else error) from None
            except (ray.exceptions.RayActorError, Silent):
                self._drop(actor)
                if not tries_left:
                    raise

    def _started(self) -> Any:
        with self._lock:
            if self._actor is None:
                options = pinned(self._node_id) | {"max_concurrency": READS_AHEAD + 2}
                actor = ray.remote(CopyWorker).options(**options).remote()
                _await(actor.answer.remote(), START_SECONDS)
                self._actor = actor
            return self._actor

    def _drop(self, actor: Any) -> None:
        with self._lock:
            if actor is not None and actor is self._actor:
                ray.kill(actor)
                self._actor = None


_worker = cache(_Worker)


def _result(actor: Any, call: Any, seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not ray.wait([call], timeout=1)[0]:
        if time.monotonic() > deadline:
            raise Silent
        _await(actor.answer.remote(), SILENT_SECONDS)
    return ray.get(call)


def _await(call: Any, seconds: int) -> None:
    """Counts its looks and not the time, which also passes while this process is frozen."""
    if not any(ray.wait([call], timeout=1)[0] for _ in range(seconds)):
        raise Silent
    ray.get(call)


def size_of(entries: copier.Entries) -> int:
    return sum(entry["size"] for entry in copier.of_kind(entries, "file").values())


def cause(error: Exception) -> str:
    """Ray's own text for a lost node names it by its ID and its address."""
    if isinstance(error, _LOST):
        return "it was lost"
    return str(getattr(error, "cause", error)).strip().rpartition("\n")[2]
