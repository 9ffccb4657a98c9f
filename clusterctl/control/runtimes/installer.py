"""Installs the same Python environment on all nodes from one lock, the exact list of package files."""

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes import downloads, locks
from clusterctl.control.runtimes.environment import FoundRuntimes, folder, preset_runtime, variables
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
    """Installs the same Python environment on all hosts, and records the outcome in `found`.

    A lock that is already installed on a node is reused if it fits all nodes, and the head's is tried first.
    Otherwise a new lock is resolved. With `check`, nothing is installed.
    """
    nodes, failures = each(hosts, lambda host: _describe(inventory, host, found))
    hosts = [host for host in hosts if host.name in nodes]
    hosts.sort(key=lambda host: host.name != inventory.head)

    lock, up_to_date = _reusable_lock(hosts, nodes, found)
    outdated = [host for host in hosts if host not in up_to_date]
    if outdated and not check:
        lock = lock or _new_lock(inventory, hosts, nodes, found)
        platforms = {host.name: nodes[host.name] for host in outdated}
        failures |= locks.missing_compilers(platforms, names_of(lock["wheels"]), bool(lock.get("toolkit")))
        ready = [host for host in outdated if host.name not in failures]
        if ready:
            failures |= _install(inventory, ready, lock, donors=up_to_date)
        found.runtimes |= {host.name: preset_runtime(inventory, host, lock) for host in outdated}

    found.changed = [host.name for host in outdated if host.name not in failures]
    found.failures |= failures
    found.runtimes = {name: runtime for name, runtime in found.runtimes.items() if name not in failures}


def _reusable_lock(
    hosts: list[Host], nodes: ProbedNodes, found: FoundRuntimes
) -> tuple[Lock | None, list[Host]]:
    """Returns the first installed lock that fits all nodes and the hosts that have it, or (None, [])."""
    installed = {}
    for host in hosts:
        lock = found.locks[host.name]
        if lock:
            installed[host] = lock

    for lock in installed.values():
        if all(locks.fits(lock, node) for node in nodes.values()):
            return lock, [host for host in installed if installed[host]["name"] == lock["name"]]
    return None, []


def _describe(inventory: Inventory, host: Host, found: FoundRuntimes) -> NodePlatform:
    """Asks a node for what decides which packages it can run: CPU, glibc, Pythons, compilers and GPUs."""
    gpus = found.gpus[host.name]
    env = variables(inventory, host.name)
    node = host.remote(environments.describe)(with_gpus=False)
    tools = host.remote(toolchain.find)(None, env)
    return node | {"driver": gpus.driver, "capabilities": gpus.capabilities, "tools": tools, "env": env}


def _new_lock(inventory: Inventory, hosts: list[Host], nodes: ProbedNodes, found: FoundRuntimes) -> Lock:
    """Resolves the inventory's [runtime] into a new lock, the exact list of package files for all nodes.

    Raises an error if the head's GPUs are unusable, or if some GPUs are unusable and no other node has any.
    """
    refused = {name: found.failures[name] for name, choice in found.gpus.items() if choice.refusal}
    if refused and (inventory.head in refused or not any(node["driver"] for node in nodes.values())):
        raise failed(refused, "nothing was installed:")
    try:
        return locks.make(inventory, hosts, nodes)
    except BadInput as error:
        raise BadInput(f"{inventory.path}: [runtime]: {error}") from None


def _install(inventory: Inventory, hosts: list[Host], lock: Lock, donors: list[Host]) -> Failures:
    """Gets the package files of a lock to the hosts and installs them. Returns the errors by node.

    Of hosts that share a file system, only one does the work. `donors` are nodes that already have the files.
    """
    folders = {host.name: folder(inventory, host) for host in hosts}
    console.say(f"Installing {console.count(len(lock['wheels']), 'package')} on {', '.join(folders)}")
    turns = Turns(hosts, folders)

    def install(host: Host) -> None:
        try:
            list(
                host.remote(environments.install, wait=900)(folders[host.name], lock, inventory.cluster.name)
            )
        except Error as error:
            raise Error(f"{error}\nFix that and run this again; the files already sent are kept") from None

    stores = {host: f"{folders[host.name]}/store" for host in turns.first}
    with holding.for_sending(stores) as lock_failures:
        locked = [host for host in turns.first if host.name not in lock_failures]
        failures = lock_failures | downloads.deliver(inventory, locked, environments.files_of(lock), donors)
        supplied = [host for host in locked if host.name not in failures]
        _, install_failures = each(supplied, install)
        return turns.shared(failures | install_failures)
