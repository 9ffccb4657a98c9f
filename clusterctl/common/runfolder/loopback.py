"""Keeps the ports of a single-node job on loopback, since Gloo, NCCL and torch have no authentication."""

from collections.abc import Mapping

ADDRESS = "127.0.0.1"
SWITCH = "CLUSTERCTL_LOOPBACK"  # which runner/startup/_clusterctl_loopback.py reads
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "VLLM_HOST_IP": ADDRESS,
    SWITCH: "1",
}


def is_wanted(job_env: Mapping[str, str]) -> bool:
    """Returns False if the job's `env` turns the use of loopback off."""
    return job_env.get(SWITCH) != "0"


def variables(job_env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that keep a job's ports on loopback, except those that its `env` sets otherwise.

    They override the node's own variables.
    """
    if not is_wanted(job_env):
        return {}
    return {name: value for name, value in VARIABLES.items() if job_env.get(name, value) == value}
