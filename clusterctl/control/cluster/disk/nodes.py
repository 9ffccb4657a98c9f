"""The nodes' disks, some of which may be shared or out of reach."""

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
    """The nodes that clusterctl logs in to. Those that fail are left out from then on."""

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
        results, failures = each(self.hosts if hosts is None else hosts, step)
        self.failures |= failures
        return results

    def runs_dirs(self, host: Host) -> list[str]:
        """A job's driver uses the head's path on any node, and second copies the node's own."""
        of_head = self._in_storage.get(accounts.RUNS, [self.inventory.runs_dir])
        return [*dict.fromkeys([*of_head, runs_dir(self.inventory, host.name)])]

    @property
    def inputs_dirs(self) -> list[str]:
        """Empty unless clusterctl may log in to every node."""
        return self._in_storage.get(accounts.INPUTS, [self.uploader.inputs_dir]) if self.uploader else []

    def leaders(self, folders: Mapping[str, Iterable[str]]) -> dict[str, dict[str, str]]:
        """Returns the node that stands for each folder of each node: one of all that share it."""
        ticket = secrets.token_hex(4)

        def claim(host: Host) -> dict[str, str]:
            return host.remote(disk.claim)([*folders[host.name]], ticket, host.name)

        head = [host for host in self.hosts if host.name == self.inventory.head]
        found = self.each(claim, head) | self.each(claim, [host for host in self.hosts if host not in head])
        self.each(lambda host: host.remote(disk.release)([*folders[host.name]], ticket))
        return found

    def copy_owners(self) -> dict[str, str | None]:
        """Returns the owner of each run that has a second copy."""
        found = self.each(
            lambda host: host.remote(disk.backup_owners)(self.runs_dirs(host), self.inventory.cluster.name)
        )
        return {run_id: owner for own in found.values() for run_id, owner in own.items()}

    def errors(self) -> dict[str, str]:
        return {name: str(error) for name, error in self.failures.items()}
