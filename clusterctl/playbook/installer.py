"""Gives all nodes the environment of one lock."""

from typing import Any

from clusterctl import console
from clusterctl.config.inventory import Inventory
from clusterctl.errors import BadInput, Error
from clusterctl.node import envs
from clusterctl.playbook import depot, locks
from clusterctl.playbook.environment import Found, built, folder
from clusterctl.remote.fleet import Failures, each
from clusterctl.remote.host import Host
from clusterctl.remote.transfer import Turns


def level(inventory: Inventory, hosts: list[Host], found: Found, check: bool) -> None:
    """A lock that a node has already is kept, the head's first, as long as it fits them all."""
    nodes, failures = each(hosts, lambda host: host.call("envs.describe"))
    hosts = sorted((host for host in hosts if host.name in nodes), key=lambda h: h.name != inventory.head)
    known = [lock for host in hosts if (lock := found.locks[host.name])]
    lock = next((lock for lock in known if all(locks.fits(lock, node) for node in nodes.values())), None)
    donors = [host for host in hosts if lock and (found.locks[host.name] or {}).get("name") == lock["name"]]
    needy = [host for host in hosts if host not in donors]
    if needy and not check:
        try:
            lock = lock or locks.make(inventory, hosts, nodes)
        except BadInput as error:
            raise BadInput(f"{inventory.path}: [runtime]: {error}") from None
        failures |= _install(inventory, needy, lock, donors)
        found.runtimes |= {host.name: built(inventory, host, lock) for host in needy}
    found.changed = [host.name for host in needy if host.name not in failures]
    found.failures |= failures
    found.runtimes = {name: runtime for name, runtime in found.runtimes.items() if name not in failures}


def _install(inventory: Inventory, hosts: list[Host], lock: dict[str, Any], donors: list[Host]) -> Failures:
    console.say(
        f"Installing {console.count(len(lock['wheels']), 'package')} on {', '.join(h.name for h in hosts)}"
    )
    folders = {host.name: folder(inventory, host) for host in hosts}
    turns = Turns(hosts, folders)
    failures = depot.deliver(inventory, turns.first, envs.files_of(lock), donors)

    def install(host: Host) -> None:
        try:
            host.call("envs.install", None, 900, folder=folders[host.name], lock=lock, cluster=cluster)
        except Error as error:
            raise Error(f"{error}\nMend that and run this again; what was sent is kept") from None

    cluster = inventory.cluster.name
    return turns.shared(failures | each([h for h in turns.first if h.name not in failures], install)[1])
