"""Makes sure that each node has its runtime, by finding it, pulling its image or building it."""

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes.environment import FoundRuntimes, detect_gpus, locate
from clusterctl.control.ssh.fleet import each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.host import container


def ensure_runtimes(inventory: Inventory, hosts: list[Host], check: bool = False) -> FoundRuntimes:
    """Makes sure that each node has its runtime, and returns the runtimes. With `check`, only looks.

    A preset's runtime is built if it is missing, differs between the nodes, or does not suit the GPUs.
    """
    gpus, failures = each(hosts, lambda host: detect_gpus(inventory, host))
    failures |= {name: Error(str(choice.refusal)) for name, choice in gpus.items() if choice.refusal}
    hosts = [host for host in hosts if host.name not in failures]

    found = locate(inventory, hosts)
    found.gpus = gpus
    found.failures |= failures
    if inventory.runtime.image:
        _, pull_failures = each(hosts, lambda host: _pull(host, found, check))
        found.failures |= pull_failures

    _forget_unsuitable(inventory, found)
    lock_names = {lock["name"] if lock else None for lock in found.locks.values()}
    if None in lock_names or len(lock_names) > 1:
        from clusterctl.control.runtimes.installer import sync_runtimes  # slow to import, and seldom needed

        sync_runtimes(inventory, [host for host in hosts if host.name in found.locks], found, check)
    return found


def _forget_unsuitable(inventory: Inventory, found: FoundRuntimes) -> None:
    """Marks a node's installed runtime as unbuilt if it no longer suits the node's GPUs or driver."""
    all_known = not found.failures and found.gpus.keys() == set(inventory.managed)
    all_gpus = [found.gpus[name] for name in found.locks] if all_known else []
    for name, lock in list(found.locks.items()):
        if not lock:
            continue
        from clusterctl.control.runtimes.needs import (  # slow to import, and only for presets
            could_gain_vllm,
            suits,
        )

        gpus = found.gpus[name]
        if not suits(lock, gpus.driver, gpus.capabilities) or could_gain_vllm(inventory, lock, all_gpus):
            found.locks[name] = None


def _pull(host: Host, found: FoundRuntimes, check: bool) -> None:
    """Pulls the runtime's container image on a node that lacks it. With `check`, only notes the lack."""
    settings = found.runtimes[host.name]["container"]
    settings["id"] = host.remote(container.image)(settings)  # so that a rebuilt image is noticed
    if not settings["id"]:
        if not check:
            console.say(f"Pulling {settings['image']} on {host.name}")
            settings["id"] = host.remote(container.pull, wait=container.PULL_SECONDS + 200)(settings)
        found.changed.append(host.name)
