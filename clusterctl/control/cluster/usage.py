"""Each node's CPU, memory and GPU usage, as Ray's dashboard reports it. It needs no login to the nodes."""

from dataclasses import dataclass
from typing import Any

from clusterctl.control.ray.ray_api import RayApi
from clusterctl.errors import Error


@dataclass(frozen=True)
class Device:
    index: int
    percent: float | None  # None if the card does not report it
    memory_used: int
    memory_total: int


@dataclass(frozen=True)
class NodeUsage:
    cpu_percent: float
    memory_used: int
    memory_total: int
    gpus: list[Device]  # NPUs too


def usage(api: RayApi) -> dict[str, NodeUsage]:
    """Returns the usage by IP. A node is left out for the few seconds until its first measurement."""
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


def _device(found: dict[str, Any], use: str, unit: int) -> Device:
    percent = found.get(use)
    used, total = (int(found.get(key) or 0) * unit for key in ("memoryUsed", "memoryTotal"))
    return Device(found["index"], None if percent is None or percent < 0 else percent, used, total)
