"""Reports whether each of this node's GPUs is free, who is using it, or why it has failed."""

from __future__ import annotations

import re
from typing import TypedDict

from .. import service
from ..host import procs
from ..records import ServiceState
from . import gpu_health, leases, nvidia_smi
from .gpu_health import GpuHealth, GpuUser

FREE = "free"
OURS = "ours"  # leased or used by this cluster
LEASED = "leased"  # by another cluster
OUTSIDE = "outside"  # not leased, and used by a process outside this cluster
FAILED = "failed"


class GpuUse(TypedDict):
    """The state of one GPU as `status` shows it: free, in use and by whom, or failed."""

    index: int
    state: str  # one of the five above
    holder: str  # the other cluster that has leased the GPU
    fault: str
    warning: str
    users: list[GpuUser]  # the processes on the GPU that are not this cluster's


class NodeGpuUse(TypedDict):
    """The use of a node's GPUs, or the failure of its driver."""

    cards: list[GpuUse]  # empty if the driver has failed
    fault: str
    fault_kind: str  # with a `fault`: the `kind` of a nvidia_smi.DriverFailure


def look(
    cluster: str, leased_as: str, count: int | None, ignore: str, seconds: float = gpu_health.SECONDS
) -> NodeGpuUse:
    """Returns the use of the `count` GPUs that the cluster's Ray has, or of all GPUs if `count` is None."""
    try:
        found = gpu_health.read(seconds, ignore)
    except nvidia_smi.DriverFailure as error:
        return NodeGpuUse(cards=[], fault=str(error), fault_kind=error.kind)

    state = service.state(cluster)
    named_gpus = [(gpu["uuid"], gpu) for gpu in found]
    if count is not None:
        named_gpus = _ray_gpus(found, state, count)

    own_pids: set[int] = set()
    if any(gpu["users"] for _, gpu in named_gpus):
        own_pids = procs.members(cluster, [state.get("supervisor"), state.get("ray")])

    holders, _ = leases.holders_and_claims()
    own_holder = leases.holder_for(leased_as)
    uses = [_use(gpu, holders.get(leases.key(name)), own_holder, own_pids) for name, gpu in named_gpus]
    return NodeGpuUse(cards=uses, fault="", fault_kind="")


def _use(
    gpu: GpuHealth, holder: leases.Holder | None, own_holder: leases.Holder, own_pids: set[int]
) -> GpuUse:
    """Classifies one GPU by its fault, the holder of its lease, and the processes on it."""
    others = [user for user in gpu["users"] if user["pid"] not in own_pids]
    if gpu["fault"]:
        state = FAILED
    elif holder:
        state = OURS if holder == own_holder else LEASED
    elif others:
        state = OUTSIDE
    elif gpu["users"]:
        state = OURS
    else:
        state = FREE

    return GpuUse(
        index=gpu["index"],
        state=state,
        holder=str(holder) if holder and holder != own_holder else "",
        fault=gpu["fault"],
        warning=gpu["warning"],
        users=others,
    )


def _ray_gpus(found: list[GpuHealth], state: ServiceState, count: int) -> list[tuple[str, GpuHealth]]:
    """Returns the `count` GPUs that Ray was given, each with the name under which it is leased.

    A GPU that the driver does not list, such as one that the inventory only declares, gets a healthy record.
    """
    entries = _visible(state) or [str(index) for index in range(count)]
    lost = (gpu for gpu in found if not gpu["uuid"])

    named_gpus = []
    for position, entry in enumerate(entries[:count]):
        matches = [gpu for gpu in found if entry == str(gpu["index"]) or gpu["uuid"].startswith(entry)]
        if matches:
            gpu = matches[0]
        elif entry.isdigit():
            gpu = _unlisted(int(entry))
        else:  # a GPU that has fallen off the bus has no UUID to match
            gpu = next(lost, _unlisted(position))
        named_gpus.append((gpu["uuid"] or entry, gpu))
    return named_gpus


def _unlisted(index: int) -> GpuHealth:
    """Returns a healthy, idle record for a GPU that the driver does not list."""
    return GpuHealth(index=index, uuid="", fault="", warning="", users=[])


def _visible(state: ServiceState) -> list[str]:
    """Returns the entries of CUDA_VISIBLE_DEVICES that this node's Ray was started with.

    The environment of Ray's process includes what the runtime's `activate` command set. For Ray in a
    container, the variable is known only from the node's spec.
    """
    env = dict(state["spec"]["runtime"]["env"]) if "spec" in state else {}
    env.update(procs.environment(procs.living(state.get("ray"))))
    return re.findall(r"[^, ]+", env.get("CUDA_VISIBLE_DEVICES", ""))
