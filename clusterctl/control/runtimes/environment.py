"""Finds each node's runtime, which is the Python environment in which Ray and the jobs run.

A runtime is either supplied by the user (a Python, an activation script or a container image), or built by
clusterctl from a preset.
"""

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

# A script that activates Ascend's CANN toolkit and transformer library, each from the first place with it.
CANN = """\
for script in {/usr/local,~}/Ascend/{ascend-toolkit,cann}/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done
for script in {/usr/local,~}/Ascend/nnal/atb/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done"""


@dataclass
class FoundRuntimes:
    """The result of looking for the runtime on several nodes. Each field is keyed by node name, or lists
    names.

    A node is in `runtimes` or in `failures`, or in neither if its runtime has not been built yet.
    """

    runtimes: dict[str, RuntimeSpec] = field(default_factory=dict)
    failures: Failures = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    locks: dict[str, Lock | None] = field(default_factory=dict)  # of nodes with a preset; None if unbuilt
    gpus: dict[str, gpu_choice.GpuChoice] = field(default_factory=dict)  # filled by `ensure_runtimes`


def folder(inventory: Inventory, host: Host) -> str:
    """Returns the folder on a node that holds the Python environments that clusterctl builds."""
    path = f"{inventory.data_dir(host.name).rstrip('/')}/envs"
    if inventory.nodes[host.name].data_dir:
        # Another cluster may use the same data_dir, and its runtime must not be pruned with this one's.
        return f"{path}/{inventory.cluster.name}"
    return path


def variables(inventory: Inventory, name: str) -> dict[str, str]:
    """Returns the environment variables that the inventory sets for a node. The node's own override [env]."""
    return inventory.env | inventory.nodes[name].env


def users_runtime(inventory: Inventory, name: str) -> RuntimeSpec | None:
    """Returns the runtime that the user supplies for a node, or None if clusterctl has to build one."""
    node = inventory.nodes[name]
    runtime = inventory.runtime
    settings = node if node.python or node.activate else runtime
    if settings.python or settings.activate or runtime.image:
        return _runtime(inventory, name, settings.python)

    if runtime.preset or runtime.packages:
        return None

    # With no settings at all, a node that is this machine uses the running Python if that has Ray.
    if inventory.login(name).host == LOCAL and find_spec("ray"):
        return _runtime(inventory, name, sys.executable)
    return None


def _runtime(inventory: Inventory, name: str, python: str | None) -> RuntimeSpec:
    """Describes how to run `python` on a node: the activation script, the variables and any container."""
    node = inventory.nodes[name]
    runtime = inventory.runtime

    scripts = [CANN] if node.npus else []
    user_script = node.activate or runtime.activate
    if user_script:
        scripts.append(user_script)
    activate = "\n".join(scripts) or None

    spec: RuntimeSpec = {"python": python, "activate": activate, "env": variables(inventory, name)}
    if runtime.image:
        spec["container"] = {
            "image": runtime.image,
            "tool": runtime.tool,
            "mounts": runtime.mounts,
            "options": runtime.options,
            "cluster": inventory.cluster.name,
            "folders": [inventory.data_dir(name), *filter(None, [inventory.cluster.storage])],
            "gpus": node.gpus,
            "npus": node.npus,
        }
    return spec


def locate(inventory: Inventory, hosts: list[Host]) -> FoundRuntimes:
    """Finds the runtimes that already exist on the nodes, with at most one call to each, changing nothing."""
    found = FoundRuntimes()
    preset_hosts = []
    for host in hosts:
        runtime = users_runtime(inventory, host.name)
        if runtime:
            found.runtimes[host.name] = runtime
        else:
            preset_hosts.append(host)
    if not preset_hosts:
        return found

    from clusterctl.control.runtimes.presets import requirements  # slow to import

    digest = requirements(inventory)

    def find_lock(host: Host) -> Lock | None:
        return host.remote(environments.find)(folder(inventory, host), digest)

    found.locks, found.failures = each(preset_hosts, find_lock)
    for host in preset_hosts:
        lock = found.locks.get(host.name)
        if lock:
            found.runtimes[host.name] = preset_runtime(inventory, host, lock)
    return found


def preset_runtime(inventory: Inventory, host: Host, lock: Lock) -> RuntimeSpec:
    """Returns the runtime that a node has once the packages of `lock` are installed on it."""
    return _runtime(inventory, host.name, f"{folder(inventory, host)}/{lock['name']}/bin/python")


def choose_gpus(inventory: Inventory, name: str, found: GpuFacts) -> gpu_choice.GpuChoice:
    """Chooses which GPUs of a node the cluster uses, among those that were detected there."""
    return gpu_choice.choose(inventory, name, found, built=users_runtime(inventory, name) is None)


def detect_gpus(inventory: Inventory, host: Host) -> gpu_choice.GpuChoice:
    """Asks a node which GPUs it has, and chooses those that the cluster uses."""
    found = host.remote(gpus.detect)(gpu_choice.should_probe(inventory, host.name))
    return choose_gpus(inventory, host.name, found)


def require(inventory: Inventory, hosts: list[Host]) -> tuple[dict[str, RuntimeSpec], Failures]:
    """Returns the runtimes and the errors by node. A runtime that is not built yet counts as an error."""
    found = locate(inventory, hosts)
    error = Error("its runtime is not built yet; run `clusterctl play runtime` first")
    unbuilt = {name: error for name, lock in found.locks.items() if not lock}
    return found.runtimes, unbuilt | found.failures
