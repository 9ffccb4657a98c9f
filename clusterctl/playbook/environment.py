"""The cluster's runtime on each node: one that exists, or one that is built here from a preset."""

import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from clusterctl import console
from clusterctl.config.inventory import LOCAL, Inventory
from clusterctl.errors import Error
from clusterctl.node.container import PULL_SECONDS
from clusterctl.remote.fleet import Failures, each
from clusterctl.remote.host import Host

Runtime = dict[str, Any]  # the arguments of node/runtime.py's `resolve`

# Ascend's toolkit and its transformer library, each from the first place that has it.
CANN = """\
for script in {/usr/local,~}/Ascend/{ascend-toolkit,cann}/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done
for script in {/usr/local,~}/Ascend/nnal/atb/set_env.sh; do
  if [ -f "$script" ]; then . "$script"; break; fi
done"""


@dataclass
class Found:
    """A node is in `runtimes`, or in `failures`, or in neither if its runtime is yet to be built."""

    runtimes: dict[str, Runtime] = field(default_factory=dict)
    failures: Failures = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    locks: dict[str, Any] = field(default_factory=dict)  # for each node that uses a preset; None if unbuilt


def folder(inventory: Inventory, host: Host) -> str:
    """Where a node keeps its environments; see node/envs.py."""
    envs = f"{inventory.data_dir(host.name).rstrip('/')}/envs"
    shareable = inventory.nodes[host.name].data_dir  # with another cluster, whose runtime we must not prune
    return f"{envs}/{inventory.cluster.name}" if shareable else envs


def variables(inventory: Inventory, name: str) -> dict[str, str]:
    return inventory.env | inventory.nodes[name].env


def existing(inventory: Inventory, name: str) -> Runtime | None:
    """The node's runtime, unless it is one that we build."""
    node, runtime = inventory.nodes[name], inventory.runtime
    own = node if node.python or node.activate else runtime
    python = own.python
    if not python and not own.activate and not runtime.image:
        if runtime.preset or runtime.packages or inventory.login(name).host != LOCAL or not find_spec("ray"):
            return None
        python = sys.executable
    return _runtime(inventory, name, python)


def _runtime(inventory: Inventory, name: str, python: str | None) -> Runtime:
    node, runtime = inventory.nodes[name], inventory.runtime
    activate = "\n".join(filter(None, [CANN if node.npus else None, node.activate or runtime.activate]))
    found: Runtime = {"python": python, "activate": activate or None, "env": variables(inventory, name)}
    if runtime.image:
        found["container"] = runtime.model_dump(include={"image", "tool", "mounts", "options"}) | {
            "cluster": inventory.cluster.name,
            "folders": [inventory.data_dir(name), *filter(None, [inventory.cluster.storage])],
            "gpus": node.gpus,
            "npus": node.npus,
        }
    return found


def locate(inventory: Inventory, hosts: list[Host]) -> Found:
    """Changes nothing, and costs at most one call."""
    runtimes = {host.name: runtime for host in hosts if (runtime := existing(inventory, host.name))}
    found = Found(runtimes)
    if ours := [host for host in hosts if host.name not in runtimes]:
        from clusterctl.playbook.presets import wish

        wished = wish(inventory)
        found.locks, found.failures = each(
            ours, lambda host: host.call("envs.find", folder=folder(inventory, host), wish=wished)
        )
        for host in ours:
            if lock := found.locks.get(host.name):
                runtimes[host.name] = built(inventory, host, lock)
    return found


def built(inventory: Inventory, host: Host, lock: dict[str, Any]) -> Runtime:
    return _runtime(inventory, host.name, f"{folder(inventory, host)}/{lock['name']}/bin/python")


def provide(inventory: Inventory, hosts: list[Host], check: bool = False) -> Found:
    """Build the runtime where it is missing or differs from the other nodes'."""
    found = locate(inventory, hosts)
    if inventory.runtime.image:
        _pull(hosts, found, check)
    names = {name: lock and lock["name"] for name, lock in found.locks.items()}
    if not all(names.values()) or len(set(names.values())) > 1:
        from clusterctl.playbook.installer import level

        level(inventory, [host for host in hosts if host.name in names], found, check)
    return found


def _pull(hosts: list[Host], found: Found, check: bool) -> None:
    def image(host: Host) -> None:
        settings = found.runtimes[host.name]["container"]
        settings["id"] = host.call("container.image", settings=settings)  # so a rebuilt image is noticed
        if not settings["id"] and not check:
            console.say(f"Pulling {settings['image']} on {host.name}")
            settings["id"] = host.call("container.pull", wait=PULL_SECONDS + 200, settings=settings)
            found.changed.append(host.name)
        elif not settings["id"]:
            found.changed.append(host.name)

    found.failures |= each(hosts, image)[1]


def require(inventory: Inventory, hosts: list[Host]) -> tuple[dict[str, Runtime], Failures]:
    """For work inside the runtime, where it is a failure to have none."""
    found = locate(inventory, hosts)
    unbuilt = Error("its runtime is not built yet; run `clusterctl play runtime` first")
    return found.runtimes, {name: unbuilt for name, lock in found.locks.items() if not lock} | found.failures
