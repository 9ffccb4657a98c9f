"""Reads each node's CPU, memory and GPU usage from Ray's dashboard, without logging in to the nodes."""

from dataclasses import dataclass
from typing import Any

from clusterctl.control.ray.ray_api import RayApi
from clusterctl.errors import Error


@dataclass(frozen=True)
class Device:
    """The utilisation and memory, in bytes, of one GPU or NPU."""

    index: int
    percent: float | None  # None if the device does not report it
    memory_used: int
    memory_total: int


@dataclass(frozen=True)
class NodeUsage:
    """One node's current CPU utilisation, memory use in bytes, and GPU usage."""

    cpu_percent: float
    memory_used: int
    memory_total: int
    gpus: list[Device]  # NPUs too


def usage(api: RayApi) -> dict[str, NodeUsage]:
    """Returns the resource usage of each live node, by IP.

    A new node is left out for the few seconds until Ray first measures it.
    """
    nodes = [node for node in api.node_summaries() if node.get("mem")]
    try:
        alive = [node for node in nodes if node["raylet"].get("state") == "ALIVE"]
        return {node["raylet"]["nodeManagerAddress"]: _node(node) for node in alive}
    except (LookupError, TypeError) as error:  # the dashboard's format is not a public API
        cause = f"this Ray reports usage in an unknown form ({error!r})"
        raise Error(f"{cause}; use `clusterctl status`") from None


def _node(found: dict[str, Any]) -> NodeUsage:
    total, available = found["mem"][:2]
    gpus = [_device(gpu, "utilizationGpu", unit=1 << 20) for gpu in found.get("gpus") or []]
    npus = [_device(npu, "utilizationAicore", unit=1) for npu in found.get("npus") or []]
    return NodeUsage(found["cpu"], int(total - available), int(total), gpus + npus)


def _device(found: dict[str, Any], percent_key: str, unit: int) -> Device:
    """Converts the dashboard's entry for a GPU or NPU. `unit` is the size in bytes of its unit of memory."""
    percent = found.get(percent_key)
    if percent is not None and percent < 0:
        percent = None

    used = int(found.get("memoryUsed") or 0) * unit
    total = int(found.get("memoryTotal") or 0) * unit
    return Device(found["index"], percent, used, total)
