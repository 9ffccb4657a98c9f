"""How busy each node is, as Ray's agents measure it. That needs no login to the nodes."""

from dataclasses import dataclass
from typing import Any

from clusterctl.jobs.api import RayApi


@dataclass(frozen=True)
class Device:
    index: int
    percent: float | None  # some cards do not tell
    memory_used: int
    memory_total: int


@dataclass(frozen=True)
class Usage:
    cpu_percent: float
    memory_used: int
    memory_total: int
    gpus: list[Device]  # NPUs too


def usage(api: RayApi) -> dict[str, Usage]:
    """By IP. A node is left out for the few seconds until its first measurement."""
    return {
        node["raylet"]["nodeManagerAddress"]: Usage(
            node["cpu"],
            memory_used=int(node["mem"][0] - node["mem"][1]),
            memory_total=int(node["mem"][0]),
            gpus=[_device(gpu, "utilizationGpu", unit=1 << 20) for gpu in node.get("gpus") or []]
            + [_device(npu, "utilizationAicore", unit=1) for npu in node.get("npus") or []],
        )
        for node in api.node_summaries()
        if node.get("mem") and node["raylet"].get("state") == "ALIVE"
    }


def _device(found: dict[str, Any], use: str, unit: int) -> Device:
    percent = found.get(use)
    used, total = (int(found.get(key) or 0) * unit for key in ("memoryUsed", "memoryTotal"))
    return Device(found["index"], None if percent is None or percent < 0 else percent, used, total)
