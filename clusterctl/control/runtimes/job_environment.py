"""Works out the runtime and the environment variables that jobs get on each node.

Commands that run inside the runtime, such as `exec --runtime`, get the same ones.
"""

from typing import Any

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes import environment
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.node.cluster import job_runtime
from clusterctl.node.host import net
from clusterctl.node.records import RuntimeSpec

_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # as Ray sets it for a job


def variables(inventory: Inventory, name: str, ip: str | None, interface: str | None) -> dict[str, str]:
    """Returns the environment variables that tell a node's jobs which GPUs and network interface to use.

    Without them, libraries would choose an interface by the hostname, or take the first. Usage reporting by
    vLLM and Hugging Face is also turned off.
    """
    node = inventory.nodes[name]
    env = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    if ip and interface:
        env |= {"GLOO_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface, "VLLM_HOST_IP": ip}
        env["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the "=", eth1 would match eth10 too
        if node.npus:
            env |= {"HCCL_IF_IP": ip, "HCCL_SOCKET_IFNAME": f"={interface}"}

    if isinstance(node.gpus, list):
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, node.gpus))}

    # A container is given only the listed NPUs, and numbers them from 0.
    if isinstance(node.npus, list) and not inventory.runtime.image:
        env["ASCEND_RT_VISIBLE_DEVICES"] = ",".join(map(str, sorted(node.npus)))
    return env


def locate(
    inventory: Inventory, hosts: list[Host], next_up: bool = False
) -> tuple[dict[str, RuntimeSpec], Failures]:
    """Returns the runtime that jobs get on each node, with its variables, and the errors by node.

    That is the runtime in which Ray is running or, where Ray is down, the one that `up` would start it in.
    With `next_up`, a node whose inventory settings have changed since `up` also gets the one `up` would use.
    """
    running, failures = each(hosts, lambda host: host.remote(job_runtime.running)(inventory.cluster.name))
    hosts = [host for host in hosts if host.name in running]
    wanted, unbuilt = environment.require(inventory, hosts)

    runtimes: dict[str, RuntimeSpec] = {}
    changed = []
    for name, answer in running.items():
        if not answer:
            continue
        runtime, added_env = answer
        runtimes[name] = runtime | {"env": runtime["env"] | added_env}
        if name not in wanted or _differs(runtime, wanted[name]):
            changed.append(name)

    if next_up:
        runtimes = {name: runtime for name, runtime in runtimes.items() if name not in changed}
    elif changed:
        console.warn(
            f"{', '.join(changed)}: the inventory has changed, but jobs and this command get the runtime and "
            "[env] of the last `up`; run it again to apply the change"
        )

    remaining = [host for host in hosts if host.name in wanted and host.name not in runtimes]
    planned, planning_failures = each(remaining, lambda host: _planned(inventory, host, wanted[host.name]))
    failures |= planning_failures
    failures |= {name: error for name, error in unbuilt.items() if name not in runtimes}

    runtimes |= planned
    for name, runtime in runtimes.items():
        runtimes[name] = runtime | {"env": _UNBUFFERED | runtime["env"]}
    return runtimes, failures


def _differs(running: RuntimeSpec, wanted: RuntimeSpec) -> bool:
    """True if the runtime in which Ray is running differs from the one that the inventory now describes."""

    def settings(runtime: RuntimeSpec) -> tuple[Any, ...]:
        container: dict[str, Any] = {**runtime.get("container", {}), "id": None, "gpus": None}
        env = {name: runtime["env"].get(name) for name in wanted["env"]}
        return runtime["python"], runtime["activate"], container, env

    return settings(running) != settings(wanted)


def _planned(inventory: Inventory, host: Host, runtime: RuntimeSpec) -> RuntimeSpec:
    """Returns a node's runtime with the GPU and network variables added that `up` would set.

    The network interface is known only if the inventory gives the node's `ip`.
    """
    name = host.name
    ip = inventory.declared_ip(name)
    interfaces = host.remote(net.interfaces)()
    interface = next((found["name"] for found in interfaces if found["ip"] == ip), None)

    node = inventory.nodes[name]
    if not isinstance(node.gpus, list):
        node = node.model_copy(update={"gpus": environment.detect_gpus(inventory, host).gpus})
    with_chosen_gpus = inventory.model_copy(update={"nodes": {name: node}})

    added_env = variables(with_chosen_gpus, name, ip, interface) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return runtime | {"env": added_env | runtime["env"]}
