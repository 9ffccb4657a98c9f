"""Keeps the ports of a job on one node off the lab's network. Gloo, NCCL and torch have no login."""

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
    return job_env.get(SWITCH) != "0"


def variables(job_env: Mapping[str, str]) -> dict[str, str]:
    """Returns those that the job's `env` leaves unset. They replace the node's own."""
    if not is_wanted(job_env):
        return {}
    return {name: value for name, value in VARIABLES.items() if job_env.get(name, value) == value}
