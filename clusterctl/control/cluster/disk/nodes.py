"""Gives `du`, `rm` and `prune` access to the nodes' disks, some of which may be shared or unreachable."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.cluster import access
from clusterctl.control.runs.histories import runs_dir
from clusterctl.control.ssh.fleet import Fleet, each
from clusterctl.control.ssh.host import Host
from clusterctl.node.runs import accounts, disk

T = TypeVar("T")

DISK_SECONDS = 3600


class Disks:
    """The nodes whose disks `du`, `rm` and `prune` work on, and the cluster's folders there.

    A node that fails is left out of all later steps.
    """

    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self.inventory = inventory
        self._hosts, self.failures = fleet.open_nodes(inventory, inventory.managed)
        self.uploader = access.uploader(inventory, fleet)
        self._in_storage: dict[str, list[str]] = {}
        storage = inventory.cluster.storage
        if storage and self._hosts:
            asked = self._hosts.get(inventory.head) or self.hosts[0]
            self._in_storage = asked.remote(accounts.writable)(storage)

    @property
    def hosts(self) -> list[Host]:
        return [host for name, host in self._hosts.items() if name not in self.failures]

    @property
    def head_failed(self) -> bool:
        return not self.inventory.cluster.address and self.inventory.head in self.failures

    def each(self, step: Callable[[Host], T], hosts: list[Host] | None = None) -> dict[str, T]:
        """Runs `step` in parallel on all working nodes, or on `hosts`, and records the failures."""
        results, failures = each(self.hosts if hosts is None else hosts, step)
        self.failures |= failures
        return results

    def runs_dirs(self, host: Host) -> list[str]:
        """Returns the folders on a node that may contain run folders or their backups.

        A job's driver uses the head's path on any node, while backups use the node's own path.
        """
        of_head = self._in_storage.get(accounts.RUNS, [self.inventory.runs_dir])
        of_node = runs_dir(self.inventory, host.name)
        return list(dict.fromkeys([*of_head, of_node]))

    @property
    def inputs_dirs(self) -> list[str]:
        """The folders that hold jobs' uploaded input files.

        The list is empty unless clusterctl may log in to every node.
        """
        if not self.uploader:
            return []
        return self._in_storage.get(accounts.INPUTS, [self.uploader.inputs_dir])

    def leaders(self, folders: Mapping[str, Iterable[str]]) -> dict[str, dict[str, str]]:
        """Picks one node as the leader of each folder, so that a folder shared by several nodes is handled
        once.

        Returns the leader's name for each node and each of its folders.
        """
        ticket = secrets.token_hex(4)

        def claim(host: Host) -> dict[str, str]:
            return host.remote(disk.claim)([*folders[host.name]], ticket, host.name)

        head = [host for host in self.hosts if host.name == self.inventory.head]
        found = self.each(claim, head)  # the head claims first, so that it leads the folders that it shares
        workers = [host for host in self.hosts if host not in head]
        found = found | self.each(claim, workers)
        self.each(lambda host: host.remote(disk.release)([*folders[host.name]], ticket))
        return found

    def backup_owners(self) -> dict[str, str | None]:
        """Returns the owner, by run ID, of each run that has a backup on some node."""

        def ask(host: Host) -> dict[str, str | None]:
            return host.remote(disk.backup_owners)(self.runs_dirs(host), self.inventory.cluster.name)

        owners: dict[str, str | None] = {}
        for on_node in self.each(ask).values():
            owners |= on_node
        return owners

    def errors(self) -> dict[str, str]:
        return {name: str(error) for name, error in self.failures.items()}
