"""The runtime as a job would get it on this node now."""

from __future__ import annotations

from .. import service
from ..host import procs, runtime
from ..records import RuntimeSpec
from .supervisor import Supervisor


def running(cluster: str) -> tuple[RuntimeSpec, dict[str, str]] | None:
    """Returns the runtime of the node's Ray, and the variables that are added to it; None if it is down."""
    state = service.state(cluster)
    if not state["running"]:
        return None
    spec = state["spec"]
    added = Supervisor(cluster).variables(runtime.resolve(**spec["runtime"])[1])
    del added[procs.MARK]  # a restart of Ray ends what has it
    added.update(RAY_ADDRESS=f"{spec['head_ip']}:{spec['port']}", RAY_USAGE_STATS_ENABLED="0")
    return spec["runtime"], added
