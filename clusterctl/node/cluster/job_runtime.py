"""Reports the Python runtime and the environment variables that a job would get on this node now."""

from __future__ import annotations

from .. import service
from ..host import procs, runtime
from ..records import RuntimeSpec
from .supervisor import Supervisor


def running(cluster: str) -> tuple[RuntimeSpec, dict[str, str]] | None:
    """Returns the runtime of this node's Ray and the variables added to it, or None if Ray is not running."""
    state = service.state(cluster)
    if not state["running"]:
        return None

    spec = state["spec"]
    supervisor = Supervisor(cluster)
    _, env = runtime.resolve(**spec["runtime"])
    added = supervisor.variables(env)
    del added[procs.MARK]  # a restart of Ray kills every process that has this variable
    added.update(RAY_ADDRESS=f"{spec['head_ip']}:{spec['port']}", RAY_USAGE_STATS_ENABLED="0")
    return spec["runtime"], added
