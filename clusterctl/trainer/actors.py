"""Ray: the placement group, plain classes as actors in it, and calls to many of them with a deadline."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.node import net
from clusterctl.trainer.records import note

Pending = Callable[[], list[Any]]  # waits for a call, and returns each member's result
PATIENCE = 15  # seconds before the user is told of a wait


class Lost(Exception):
    """A worker or a node is gone or stuck. Another try may help."""


@dataclass(frozen=True)
class Slot:
    """Where one process runs."""

    bundle: int
    node: str
    ip: str
    gpus: tuple[str, ...]
    threads: str = "1"

    def split(self) -> list[Self]:
        """One for each GPU."""
        return [replace(self, gpus=(gpu,)) for gpu in self.gpus] or [self]

    def __str__(self) -> str:
        return f"{self.node} ({self.ip})" + (f", GPU {','.join(self.gpus)}" if self.gpus else "")


class Group:
    """Actors of one class, which are called together."""

    def __init__(self, name: str, members: list[Any], slots: list[Slot], timeout: float) -> None:
        self.name, self.members, self.slots, self.timeout = name, members, slots, timeout

    def __len__(self) -> int:
        return len(self.members)

    def submit(self, method: str, *args: Any, each: Sequence[Any] | None = None) -> Pending:
        """Begin a call. With `each`, the first so many members get one item of it as their first argument."""
        own = [(item,) for item in each] if each is not None else [()] * len(self)
        calls = [
            getattr(member, method).remote(*first, *args)
            for member, first in zip(self.members, own, strict=False)
        ]
        return lambda: self._wait(method, calls)

    def call(self, method: str, *args: Any, each: Sequence[Any] | None = None) -> list[Any]:
        return self.submit(method, *args, each=each)()

    @staticmethod
    def share(value: Any) -> Any:
        """A large argument, stored once for all members."""
        return ray.put(value)

    def _wait(self, method: str, calls: list[ray.ObjectRef]) -> list[Any]:
        """The first failure ends the wait, since the others may be waiting for the one that failed."""
        deadline = time.monotonic() + self.timeout
        results = {}
        while waiting := [call for call in calls if call not in results]:
            ready, _ = ray.wait(waiting, timeout=max(0, deadline - time.monotonic()), fetch_local=False)
            index = calls.index((ready or waiting)[0])
            who = f"{self.name} {index} on {self.slots[index]}"
            try:
                results[calls[index]] = ray.get(calls[index], timeout=max(0, deadline - time.monotonic()))
            except ray.exceptions.RayTaskError as error:
                raise _explain(error, who) from None
            except ray.exceptions.GetTimeoutError:
                raise Lost(
                    f"{who} did not finish `{method}` within train.timeout = {self.timeout:g} s; "
                    "raise it if this work does take longer"
                ) from None
            except ray.exceptions.RayError as error:
                raise Lost(f"{who} was lost: {error}") from None
        return [results[call] for call in calls]


def _explain(error: ray.exceptions.RayTaskError, who: str) -> Exception:
    cause = error.cause
    if isinstance(cause, Error):
        return Error(f"{who}: {cause}")
    summary = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    if type(cause).__name__ == "OutOfMemoryError" or "out of memory" in str(cause):
        return Error(
            f"{who} ran out of memory ({summary}); lower train.micro_tokens or "
            "rollout.gpu_memory_utilization, or use train.zero_stage = 3, train.offload or train.lora_rank"
        )
    print(error.traceback_str, flush=True)
    return Lost(f"{who} failed with {summary}")


class Site:
    """The job's placement group, divided into a slot for each process."""

    def __init__(self, job: PpoJob, check_stop: Callable[[], None]) -> None:
        self.job = job
        layout = job.placement
        bundles = layout.bundles()
        self.group = ray.util.placement_group(bundles, "PACK" if layout.device == "cuda" else "SPREAD")
        self._wait_for_room(bundles, check_stop)
        locate = ray.remote(_locate)
        calls = [
            locate.options(num_cpus=held["CPU"], num_gpus=held.get("GPU", 0), **self._in(index)).remote(index)
            for index, held in enumerate(bundles)
        ]
        whole: list[Slot] = ray.get(calls, timeout=layout.timeout)
        self.engines = whole[: layout.engines]
        training = whole if layout.mode == "shared" else whole[layout.engines :]
        singles = [single for slot in training for single in slot.split()]
        self.learners, self.critics = singles[: layout.learners], singles[layout.learners :]

    def _wait_for_room(self, bundles: list[dict[str, float]], check_stop: Callable[[], None]) -> None:
        timeout = self.job.placement.timeout
        needs = " and ".join(f"{sum(bundle[key] for bundle in bundles):g} {key}s" for key in bundles[0])
        start, told = time.monotonic(), False
        while not self.group.wait(1):
            check_stop()
            if time.monotonic() - start > timeout:
                raise Lost(
                    f"{needs} did not come free within placement.timeout = {timeout:g} s; "
                    "see `clusterctl status` for nodes that are down or busy"
                )
            if not told and time.monotonic() - start > PATIENCE:
                told = True
                note(f"waiting up to {timeout:g} s for {needs}; a node may be down or busy")

    def _in(self, bundle: int) -> dict[str, Any]:
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, bundle)}

    def start(self, name: str, kind: type, slots: list[Slot]) -> Group:
        """One actor in each slot. `construct` makes it `kind(*args)`."""
        members = []
        for slot in slots:
            # The group holds the resources. Ray's own share-out could not give two actors the same GPUs.
            variables = {
                "OMP_NUM_THREADS": slot.threads,
                "CUDA_VISIBLE_DEVICES": ",".join(slot.gpus),
                "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            }
            options = {"num_cpus": 0, "runtime_env": {"env_vars": variables}, **self._in(slot.bundle)}
            members.append(ray.remote(_deferred(kind)).options(**options).remote())
        return Group(name, members, slots, self.job.train.timeout)


def _locate(bundle: int) -> Slot:
    node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    gpus = tuple(map(str, ray.get_gpu_ids()))
    threads = os.environ.get("OMP_NUM_THREADS", "1")  # the user's, or else Ray's: the CPUs of this task
    return Slot(bundle, node["NodeManagerHostname"], ray.util.get_node_ip_address(), gpus, threads)


def _deferred(kind: type) -> type:
    """`kind`, but built by a call: Ray would turn an error of its constructor into mere text."""

    def construct(self: Any, args: tuple[Any, ...]) -> None:
        _use_the_nodes_address()
        kind.__init__(self, *args)  # type: ignore[misc]

    return type(kind.__name__, (kind,), {"__init__": lambda self: None, "construct": construct})


def _use_the_nodes_address() -> None:
    """On a cluster that someone else started, Gloo, NCCL and vLLM would go by the hostname."""
    ip = ray.util.get_node_ip_address()
    os.environ.setdefault("VLLM_HOST_IP", ip)
    for interface in net.interfaces():
        if interface["ip"] == ip:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface["name"])
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface['name']}")
