"""Lists Ray's nodes, and calls functions of clusterctl.node on them through Ray."""

import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clusterctl import node as node_package
from clusterctl.common.runfolder.spec import NODE_LABEL
from clusterctl.node import Refusal
from clusterctl.node.files import copier, endpoints
from clusterctl.node.files.copy_worker import CopyWorker

P = ParamSpec("P")
R = TypeVar("R")

HEAD = "node:__internal_head__"  # the resource that marks the head
CALL_SECONDS = 600
SLOWEST_DISK = 10e6  # bytes a second, for the deadline of a checksum
READS_AHEAD = 3  # how many reads are in flight during a copy from another node
START_SECONDS = 120  # for a CopyWorker's first answer
SILENT_SECONDS = 15  # for each later answer
TRIES = 3
_LOST = (
    ray.exceptions.NodeDiedError,
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
)


def connect(address: str = "auto") -> None:
    """Connects a helper process, which is no part of the job, to Ray.

    Its tasks carry their code with them. They do not need the job's package, which Ray may have dropped.
    """
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray.cloudpickle.register_pickle_by_value(node_package)
    ray.init(address, log_to_driver=False, logging_level="error")


def name_of(ray_node: dict[str, Any]) -> str:
    """Returns the name of an entry of `ray.nodes()`, or its address if the node was started by hand."""
    return ray_node["Labels"].get(NODE_LABEL, ray_node["NodeManagerAddress"])


def names() -> dict[str, str]:
    """Returns the name of each live node, by Ray's ID."""
    return {node["NodeID"]: name_of(node) for node in ray.nodes() if node["Alive"]}


def others() -> dict[str, str]:
    """Returns the name of each live node except the one that this process runs on, by Ray's ID."""
    here = ray.get_runtime_context().get_node_id()
    return {node_id: name for node_id, name in names().items() if node_id != here}


def head() -> str:
    """Returns Ray's ID of the head node."""
    return next(node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])


def lost() -> str:
    """Returns the names of the nodes that Ray has lost, and that have not come back."""
    known = ray.nodes()
    all_names = {name_of(node) for node in known}
    live_names = {name_of(node) for node in known if node["Alive"]}
    return " and ".join(sorted(all_names - live_names))


def pinned(node_id: str) -> dict[str, Any]:
    """Returns the Ray options that run a task or an actor on the given node, without taking a CPU."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def remote(actor: Any, method: Callable[Concatenate[Any, P], object]) -> Callable[P, Any]:
    """Returns `actor.METHOD.remote`, typed for mypy: `remote(actor, CommandActor.send)(signal)`."""
    return getattr(actor, method.__name__).remote


def start(node_id: str, function: Callable[..., R], *args: Any) -> "ray.ObjectRef[R]":
    """Starts a function as a Ray task on the given node, with no retries, and returns its future."""
    return ray.remote(function).options(**pinned(node_id), max_retries=0).remote(*args)


def on(node_id: str, size: int = 0) -> endpoints.Remote:
    """Returns a wrapper that runs functions on a node, as in `on(node_id)(file_io.tree)(path)`.

    Each call's time limit is long enough to read `size` bytes from a slow disk.
    """
    return lambda function: partial(_worker(node_id).call, CALL_SECONDS + size / SLOWEST_DISK, function)


class Silent(ray.exceptions.RayError):
    """Raised when a node does not answer a call in time."""

    def __str__(self) -> str:
        return "it did not answer in time"


class _Worker:
    """A handle on the CopyWorker actor of one node.

    An actor that dies or freezes is replaced and the call is retried, so a function may run twice.
    """

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._lock = threading.Lock()
        self._actor: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a function in the actor and returns its result. Each try may take `seconds`."""
        for tries_left in reversed(range(TRIES)):
            actor = None
            try:
                actor = self._started()
                return _result(actor, actor.call.remote(function, *args), seconds)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, OSError | Refusal):
                    raise error.cause from None
                raise error from None
            except (ray.exceptions.RayActorError, Silent):
                self._drop(actor)
                if not tries_left:
                    raise

    def _started(self) -> Any:
        """Returns the actor, after starting it if need be."""
        with self._lock:
            if self._actor is None:
                options = pinned(self._node_id) | {"max_concurrency": READS_AHEAD + 2}
                actor = ray.remote(CopyWorker).options(**options).remote()
                _await(actor.answer.remote(), START_SECONDS)
                self._actor = actor
            return self._actor

    def _drop(self, actor: Any) -> None:
        """Kills a failed actor, unless another thread has already replaced it."""
        with self._lock:
            if actor is not None and actor is self._actor:
                ray.kill(actor)
                self._actor = None


_worker = cache(_Worker)


def _result(actor: Any, call: Any, seconds: float) -> Any:
    """Waits for the result of an actor's call. Raises Silent after `seconds`, or if the actor freezes."""
    deadline = time.monotonic() + seconds
    while not ray.wait([call], timeout=1)[0]:
        if time.monotonic() > deadline:
            raise Silent
        _await(actor.answer.remote(), SILENT_SECONDS)
    return ray.get(call)


def _await(call: Any, seconds: int) -> None:
    """Waits for a Ray call to finish, and raises Silent if that takes more than about `seconds`.

    It counts polls and not clock time, because the clock also runs while this process is frozen.
    """
    if not any(ray.wait([call], timeout=1)[0] for _ in range(seconds)):
        raise Silent
    ray.get(call)


def size_of(entries: endpoints.Entries) -> int:
    """Returns the total size in bytes of the files in a folder listing."""
    return sum(entry["size"] for entry in copier.of_kind(entries, "file").values())


def cause(error: Exception) -> str:
    """Returns a one-line description of an error from a call on a node.

    A lost node gets a text of our own, since Ray's text names the node only by its ID and address.
    """
    if isinstance(error, _LOST):
        return "it was lost"
    text = str(getattr(error, "cause", error))
    return text.strip().rpartition("\n")[2]
