"""Installs the environment of one lock on all nodes."""

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes import downloads, locks
from clusterctl.control.runtimes.environment import FoundRuntimes, built, folder, variables
from clusterctl.control.runtimes.locks import ProbedNodes
from clusterctl.control.runtimes.needs import names_of
from clusterctl.control.ssh import holding
from clusterctl.control.ssh.fleet import Failures, each, failed
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.transfer import Turns
from clusterctl.errors import BadInput, Error
from clusterctl.node.envs import environments
from clusterctl.node.host import toolchain
from clusterctl.node.records import Lock, NodePlatform


def sync_runtimes(inventory: Inventory, hosts: list[Host], found: FoundRuntimes, check: bool) -> None:
    """Reuses a lock that a node has, the head's first, if it fits all nodes. Otherwise makes a new one."""
    nodes, failures = each(hosts, lambda host: _describe(inventory, host, found))
    hosts = sorted((host for host in hosts if host.name in nodes), key=lambda h: h.name != inventory.head)
    held = {host: lock for host in hosts if (lock := found.locks[host.name])}
    lock = next((lock for lock in held.values() if all(locks.fits(lock, n) for n in nodes.values())), None)
    donors = [host for host in held if lock and held[host]["name"] == lock["name"]]
    outdated = [host for host in hosts if host not in donors]
    if outdated and not check:
        lock = lock or _new_lock(inventory, hosts, nodes, found)
        platforms = {host.name: nodes[host.name] for host in outdated}
        failures |= locks.missing_compilers(platforms, names_of(lock["wheels"]), bool(lock.get("toolkit")))
        able = [host for host in outdated if host.name not in failures]
        if able:
            failures |= _install(inventory, able, lock, donors)
        found.runtimes |= {host.name: built(inventory, host, lock) for host in outdated}
    found.changed = [host.name for host in outdated if host.name not in failures]
    found.failures |= failures
    found.runtimes = {name: runtime for name, runtime in found.runtimes.items() if name not in failures}


def _describe(inventory: Inventory, host: Host, found: FoundRuntimes) -> NodePlatform:
    gpus = found.gpus[host.name]
    env = variables(inventory, host.name)
    node = host.remote(environments.describe)(with_gpus=False)
    tools = host.remote(toolchain.find)(None, env)
    return node | {"driver": gpus.driver, "capabilities": gpus.capabilities, "tools": tools, "env": env}


def _new_lock(inventory: Inventory, hosts: list[Host], nodes: ProbedNodes, found: FoundRuntimes) -> Lock:
    """Refuses if the nodes whose GPUs were refused include the head, or are the only ones with GPUs."""
    refused = {name: found.failures[name] for name, choice in found.gpus.items() if choice.refusal}
    if refused and (inventory.head in refused or not any(node["driver"] for node in nodes.values())):
        raise failed(refused, "nothing was installed:")
    try:
        return locks.make(inventory, hosts, nodes)
    except BadInput as error:
        raise BadInput(f"{inventory.path}: [runtime]: {error}") from None


def _install(inventory: Inventory, hosts: list[Host], lock: Lock, donors: list[Host]) -> Failures:
    folders = {host.name: folder(inventory, host) for host in hosts}
    console.say(f"Installing {console.count(len(lock['wheels']), 'package')} on {', '.join(folders)}")
    turns = Turns(hosts, folders)

    def install(host: Host) -> None:
        try:
            list(
                host.remote(environments.install, wait=900)(folders[host.name], lock, inventory.cluster.name)
            )
        except Error as error:
            raise Error(f"{error}\nMend that and run this again; what was sent is kept") from None

    with holding.for_sending({host: f"{folders[host.name]}/store" for host in turns.first}) as unheld:
        ready = [host for host in turns.first if host.name not in unheld]
        failures = unheld | downloads.deliver(inventory, ready, environments.files_of(lock), donors)
        return turns.shared(failures | each([h for h in ready if h.name not in failures], install)[1])
