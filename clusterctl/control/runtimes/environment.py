"""Locates the cluster's runtime on each node: the user's own, or one that was built from a preset."""

import sys
from dataclasses import dataclass, field
from importlib.util import find_spec

from clusterctl.common.config.inventory import LOCAL, Inventory
from clusterctl.control.runtimes import gpu_choice
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.envs import environments
from clusterctl.node.gpus import detection as gpus
from clusterctl.node.records import GpuFacts, Lock, RuntimeSpec

# Ascend's toolkit and its transformer library, each from the first place that has it.
CANN = """\
for script in {/usr/local,~}/Ascend/{ascend-toolkit,cann}/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done
for script in {/usr/local,~}/Ascend/nnal/atb/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done"""


@dataclass
class FoundRuntimes:
    """A node is in `runtimes`, or in `failures`, or in neither if its runtime is yet to be built."""

    runtimes: dict[str, RuntimeSpec] = field(default_factory=dict)
    failures: Failures = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    locks: dict[str, Lock | None] = field(default_factory=dict)  # of nodes with a preset; None if unbuilt
    gpus: dict[str, gpu_choice.GpuChoice] = field(default_factory=dict)  # only `provide` asks for them


def folder(inventory: Inventory, host: Host) -> str:
    """Returns the folder of a node's environments; see node/envs/environments.py."""
    path = f"{inventory.data_dir(host.name).rstrip('/')}/envs"
    shareable = inventory.nodes[host.name].data_dir  # with another cluster, whose runtime we must not prune
    return f"{path}/{inventory.cluster.name}" if shareable else path


def variables(inventory: Inventory, name: str) -> dict[str, str]:
    return inventory.env | inventory.nodes[name].env


def existing(inventory: Inventory, name: str) -> RuntimeSpec | None:
    """Returns the node's runtime, or None if it is one that clusterctl builds."""
    node = inventory.nodes[name]
    runtime = inventory.runtime
    own = node if node.python or node.activate else runtime
    python = own.python
    if not python and not own.activate and not runtime.image:
        if runtime.preset or runtime.packages or inventory.login(name).host != LOCAL or not find_spec("ray"):
            return None
        python = sys.executable
    return _runtime(inventory, name, python)


def _runtime(inventory: Inventory, name: str, python: str | None) -> RuntimeSpec:
    node = inventory.nodes[name]
    runtime = inventory.runtime
    activate = "\n".join(filter(None, [CANN if node.npus else None, node.activate or runtime.activate]))
    found: RuntimeSpec = {"python": python, "activate": activate or None, "env": variables(inventory, name)}
    if runtime.image:
        found["container"] = {
            "image": runtime.image,
            "tool": runtime.tool,
            "mounts": runtime.mounts,
            "options": runtime.options,
            "cluster": inventory.cluster.name,
            "folders": [inventory.data_dir(name), *filter(None, [inventory.cluster.storage])],
            "gpus": node.gpus,
            "npus": node.npus,
        }
    return found


def locate(inventory: Inventory, hosts: list[Host]) -> FoundRuntimes:
    """Finds the runtimes that exist. It changes nothing, and costs at most one call to each node."""
    runtimes = {host.name: runtime for host in hosts if (runtime := existing(inventory, host.name))}
    found = FoundRuntimes(runtimes)
    ours = [host for host in hosts if host.name not in runtimes]
    if ours:
        from clusterctl.control.runtimes.presets import requirements  # slow to import

        digest = requirements(inventory)
        locks, failures = each(
            ours, lambda host: host.remote(environments.find)(folder(inventory, host), digest)
        )
        found.locks = locks
        found.failures = failures
        for host in ours:
            lock = found.locks.get(host.name)
            if lock:
                runtimes[host.name] = built(inventory, host, lock)
    return found


def built(inventory: Inventory, host: Host, lock: Lock) -> RuntimeSpec:
    return _runtime(inventory, host.name, f"{folder(inventory, host)}/{lock['name']}/bin/python")


def choose_gpus(inventory: Inventory, name: str, found: GpuFacts) -> gpu_choice.GpuChoice:
    return gpu_choice.choose(inventory, name, found, built=existing(inventory, name) is None)


def detect_gpus(inventory: Inventory, host: Host) -> gpu_choice.GpuChoice:
    found = host.remote(gpus.detect)(gpu_choice.wanted(inventory, host.name))
    return choose_gpus(inventory, host.name, found)


def require(inventory: Inventory, hosts: list[Host]) -> tuple[dict[str, RuntimeSpec], Failures]:
    """Like `locate`, for work inside the runtime: a node whose runtime is not built counts as failed."""
    found = locate(inventory, hosts)
    unbuilt = Error("its runtime is not built yet; run `clusterctl play runtime` first")
    return found.runtimes, {name: unbuilt for name, lock in found.locks.items() if not lock} | found.failures
