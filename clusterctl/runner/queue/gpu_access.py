"""Which GPUs a job's processes see, and the GPU broker's order to stop a job."""

import os
from typing import NamedTuple

from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.files import file_io
from clusterctl.node.gpus import gpu_broker
from clusterctl.node.host import procs
from clusterctl.runner.queue import admission

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Ray then empties VISIBLE for a task or an actor that holds no GPU. An empty VISIBLE in the job's own
# variables would also hide the GPUs from the tasks and actors that hold some.
FOR_WORKERS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
LEASES = "CLUSTERCTL_LEASES"  # turns on startup/_clusterctl_leases.py


class Eviction(NamedTuple):
    """The GPU broker's order to stop a job."""

    cause: str
    may_retry: bool

    @property
    def ending(self) -> str:
        """How the job ended, as a phrase to follow "the job", such as "was stopped, since ..."."""
        return f"was stopped, since {self.cause}"

    @property
    def message(self) -> str:
        """The final message of a run that this eviction has ended."""
        return f"it {self.ending}"


def needs_gpus(spec: RunSpec) -> bool:
    return any(bundle.get("GPU") for bundle in spec["bundles"])


def runs_on_head(spec: RunSpec) -> bool:
    """Returns whether the job is a command that Ray does not place."""
    return spec["job"].get("engine") == "command" and "clusterctl.runner.launch.place" not in spec["command"]


def for_driver(spec: RunSpec) -> dict[str, str]:
    """Returns the GPU variables for the processes that the runner starts on the head.

    They hide all GPUs, unless the job sets the variable itself or is a command that needs GPUs there.
    """
    if VISIBLE in spec["job"]["env"] or (runs_on_head(spec) and needs_gpus(spec)):
        return {}
    return {VISIBLE: ""}


def for_workers() -> dict[str, str]:
    """Returns the environment variables that limit the job's Ray tasks and actors to their own GPUs."""
    variables = dict(FOR_WORKERS)
    cluster = os.environ.get(procs.MARK)
    if cluster and gpu_broker.manages_leases(cluster):
        variables[LEASES] = "1"
    return variables


def eviction(submission: str, key: str) -> Eviction | None:
    """Returns the GPU broker's order to stop this job, or None. `key` is the key of the job's ticket."""
    stops = file_io.read_json(admission.broker_report()).get("stops", {})
    if submission in stops:
        fix = f"Ask for the GPUs that it uses, as with needs.gpus, and leave {VISIBLE} as the job finds it"
        return Eviction(f"{stops[submission]}. {fix}", may_retry=False)
    if key in stops:
        return Eviction(stops[key], may_retry=True)
    return None
