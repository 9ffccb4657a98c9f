"""The environment that jobs get on each node, for the commands that run inside the runtime too."""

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
    """Names the devices and the network interface. Libraries would go by the hostname, or take the first."""
    node = inventory.nodes[name]
    found = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if ip and interface:
        found |= {"GLOO_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface, "VLLM_HOST_IP": ip}
        found["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign, eth1 would match eth10 too
        found |= {"HCCL_IF_IP": ip, "HCCL_SOCKET_IFNAME": f"={interface}"} if node.npus else {}
    if isinstance(node.gpus, list):
        found |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, node.gpus))}
    if isinstance(node.npus, list) and not inventory.runtime.image:  # a container has only those, from 0 on
        found["ASCEND_RT_VISIBLE_DEVICES"] = ",".join(map(str, sorted(node.npus)))
    return found


def locate(
    inventory: Inventory, hosts: list[Host], next_up: bool = False
) -> tuple[dict[str, RuntimeSpec], Failures]:
    """Returns the runtime in which each node's Ray runs, or else the one that `up` would start it in.

    With `next_up`, a node whose inventory has changed since `up` gets the second.
    """
    running, failures = each(hosts, lambda host: host.remote(job_runtime.running)(inventory.cluster.name))
    hosts = [host for host in hosts if host.name in running]
    wanted, unbuilt = environment.require(inventory, hosts)
    up = {name: answer for name, answer in running.items() if answer}
    changed = [name for name in up if name not in wanted or _differs(up[name][0], wanted[name])]
    found = {name: runtime | {"env": runtime["env"] | added} for name, (runtime, added) in up.items()}
    if next_up:
        found = {name: runtime for name, runtime in found.items() if name not in changed}
    elif changed:
        names = ", ".join(changed)
        console.warn(
            f"{names}: jobs and this command get the runtime and [env] of the last `up`; run it again"
        )
    rest = [host for host in hosts if host.name in wanted and host.name not in found]
    planned, lost = each(rest, lambda host: _planned(inventory, host, wanted[host.name]))
    failures |= lost | {name: error for name, error in unbuilt.items() if name not in found}
    return {
        name: one | {"env": _UNBUFFERED | one["env"]} for name, one in (found | planned).items()
    }, failures


def _differs(running: RuntimeSpec, wanted: RuntimeSpec) -> bool:
    def settings(runtime: RuntimeSpec) -> tuple[Any, ...]:
        container: dict[str, Any] = {**runtime.get("container", {}), "id": None, "gpus": None}
        own = {name: runtime["env"].get(name) for name in wanted["env"]}
        return runtime["python"], runtime["activate"], container, own

    return settings(running) != settings(wanted)


def _planned(inventory: Inventory, host: Host, runtime: RuntimeSpec) -> RuntimeSpec:
    """The interface is known only where the inventory gives the node's `ip`."""
    name = host.name
    ip = inventory.declared_ip(host.name)
    interface = next((found["name"] for found in host.remote(net.interfaces)() if found["ip"] == ip), None)
    node = inventory.nodes[name]
    if not isinstance(node.gpus, list):
        node = node.model_copy(update={"gpus": environment.detect_gpus(inventory, host).gpus})
    chosen = inventory.model_copy(update={"nodes": {name: node}})
    ours = variables(chosen, name, ip, interface) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return runtime | {"env": ours | runtime["env"]}
