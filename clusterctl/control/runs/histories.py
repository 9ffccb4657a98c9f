"""Finds the latest history of each run, on whichever node it is stored.

A history is one version of a run: a run folder, a run folder that was set aside, or a backup. A run can have
several once another node has been the head. A scan asks all nodes for their histories. The head caches the
result, so that most commands ask only the head.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.ssh.fleet import Failures, Fleet, each, grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.cluster import head_record
from clusterctl.node.cluster.head_record import HeadRecord
from clusterctl.node.runs import histories, run_state
from clusterctl.node.runs.histories import BACKUP, FOLDER, History


def runs_dir(inventory: Inventory, node: str) -> str:
    """Returns the folder in which `node` keeps runs when it is the head and there is no shared storage."""
    return f"{inventory.data_dir(node).rstrip('/')}/runs"


@dataclass
class HistoryScan:
    """The result of asking the nodes which histories (run folders and backups) they hold.

    A run that has nothing but its folder on the head is not included.
    """

    head: str
    runs: dict[str, list[History]]  # by run ID, with the latest history first
    hosts: dict[str, Host]  # the nodes that answered
    unreachable: Failures  # the nodes that did not answer, each with its error

    def is_head_folder(self, history: History) -> bool:
        """True if the history is the run's folder on the current head."""
        return history["node"] == self.head and history["kind"] == FOLDER

    def names(self) -> dict[str, History]:
        """Returns the histories by the names that a user can give for them.

        A run's ID names its latest history, and is left out if that is the run's folder on the head. Every
        history but a backup is also named ID@NODE, with a suffix such as ".2" if the node has several.
        """
        named = {}
        for run_id, versions in self.runs.items():
            if versions and not self.is_head_folder(versions[0]):
                named[run_id] = versions[0]

        counts: Counter[str] = Counter()
        for history in self.all_histories():
            if history["kind"] == BACKUP:
                continue
            name = f"{history['run']}@{history['node']}"
            counts[name] += 1
            if counts[name] > 1:
                name = f"{name}.{counts[name]}"
            named[name] = history
        return named

    def name_of(self, history: History) -> str:
        """Returns the ID@NODE name of a history that is not a backup."""
        names = self.names()
        return next(name for name in names if names[name] is history and name != history["run"])

    def all_histories(self) -> list[History]:
        """Returns the histories of all runs in one list."""
        return [history for versions in self.runs.values() for history in versions]

    def earlier(self) -> list[History]:
        """Returns each run folder that is not its run's latest history, whether it was set aside or not."""
        older = [history for versions in self.runs.values() for history in versions[1:]]
        return [history for history in older if history["kind"] != BACKUP]

    def superseded(self) -> list[History]:
        """Returns the outdated run folders on reachable nodes that have not been set aside yet.

        If such a node became the head, it could continue the run from its outdated folder.
        """
        return [
            history
            for history in self.earlier()
            if history["kind"] == FOLDER and history["node"] in self.hosts
        ]


class Histories:
    """Looks up run folders and backups on all nodes of a cluster that has no shared storage."""

    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self.inventory = inventory
        self._fleet = fleet
        self._cluster = inventory.cluster.name
        self._head = inventory.head
        self._hosts: dict[str, Host] = {}
        self._named: dict[str, History] | None = None

    @classmethod
    def of(cls, inventory: Inventory, fleet: Fleet) -> "Histories | None":
        """Returns the cluster's `Histories`, or None if each run can only ever have one folder.

        That is so with shared storage, and with a head that somebody else started.
        """
        if inventory.cluster.storage or inventory.cluster.address:
            return None
        return cls(inventory, fleet)

    def host(self, name: str) -> Host:
        """Returns the SSH connection to a node, and opens it on first use."""
        if name not in self._hosts:
            self._hosts[name] = self._fleet.one(name, self.inventory.login(name))
        return self._hosts[name]

    def named(self, name: str) -> History | None:
        """Returns the history that a run's ID or ID@NODE names, or None for the run's folder on the head."""
        named = self.names() if self._named is None else self._named
        return named.get(name)

    def elsewhere(self) -> dict[str, History]:
        """Returns, by run ID, each latest history that is a backup or is not in the head's run folder."""
        return {name: history for name, history in self.names().items() if name == history["run"]}

    def names(self) -> dict[str, History]:
        """Returns the histories by the names that a user can give for them; see `HistoryScan.names`.

        The other nodes are asked only if the head's cached scan is out of date.
        """
        record = self._read_head_record()
        if record["fresh"]:
            cached = record.get("histories", [])
            found = [history for history in cached if history["node"] != self._head]
            if cached:
                found += self._ask_head([history["run"] for history in cached])
            scan = self._rank(found, {}, {})
        else:
            scan = self.scan()
            for name, error in scan.unreachable.items():
                console.warn(f"{name} may hold later work of these runs, and cannot be asked: {error}")

        self._named = scan.names()
        return self._named

    def scan(self, unreachable: Failures | None = None, peers: list[str] | None = None) -> HistoryScan:
        """Asks all nodes for their histories, ends the outdated ones, and caches the result on the head.

        The nodes in `unreachable` are not asked. `up` passes the other nodes' IPs as `peers`, once it has
        stopped every other head that it can reach.
        """
        unreachable = dict(unreachable or {})
        record = self._read_head_record()

        to_ask = [name for name in self.inventory.managed if name not in unreachable]
        hosts, login_failures = self._fleet.open_nodes(self.inventory, to_ask)
        found, has_other_head, read_failures = self._ask_workers(hosts)
        unreachable |= login_failures | read_failures

        cached = record.get("histories", [])
        found += [_as_lost(history) for history in cached if history["node"] in unreachable]
        found += self._ask_head([history["run"] for history in found])

        answered = {name: host for name, host in hosts.items() if name not in unreachable}
        scan = self._rank(found, answered, unreachable)
        self._end_superseded(scan)

        if peers is None:
            changes = HeadRecord(settled=not has_other_head and (record["settled"] or not unreachable))
        else:
            self._end_abandoned(scan)
            changes = HeadRecord(settled=not has_other_head, peers=peers)
        self._cache_on_head(scan, changes)
        return scan

    def _read_head_record(self) -> HeadRecord:
        return self.host(self._head).remote(head_record.read)(self._cluster, self._head)

    def _ask_workers(self, hosts: dict[str, Host]) -> tuple[list[History], bool, Failures]:
        """Asks every node but the head for its histories.

        Returns the histories, whether any of these nodes also runs as a head, and the nodes that failed.
        """
        workers = [host for name, host in hosts.items() if name != self._head]
        on_head = self.host(self._head).remote(histories.identities)(self._runs_dir(self._head))

        def ask(host: Host) -> tuple[list[History], bool]:
            is_head = host.remote(head_record.outdate)(self._cluster, host.name)
            find = host.remote(histories.find)
            return find(self._runs_dir(host.name), self._cluster, host.name, skip=on_head), is_head

        answers, failures = each(workers, ask)
        found = [history for name in sorted(answers) for history in answers[name][0]]
        has_other_head = any(is_head for _, is_head in answers.values())
        return found, has_other_head, failures

    def _ask_head(self, run_ids: list[str]) -> list[History]:
        """Returns the head's histories of these runs.

        Call this after asking the workers, so that a live run's folder never looks older than its backup.
        """
        find = self.host(self._head).remote(histories.find)
        return find(self._runs_dir(self._head), self._cluster, self._head, run_ids)

    def _runs_dir(self, node: str) -> str:
        return runs_dir(self.inventory, node)

    def _rank(self, found: list[History], hosts: dict[str, Host], unreachable: Failures) -> HistoryScan:
        """Groups histories by run, and sorts each group with the latest first.

        If nodes that share a disk report the same folder, the last report is kept. A run that a newer
        clusterctl has written is left out.
        """
        scan = HistoryScan(self._head, {}, hosts, unreachable)
        known = [history for history in found if history["node"] in self.inventory.managed]
        distinct = {(history["run"], history["identity"]): history for history in known}

        def rank(history: History) -> tuple[object, ...]:
            return (
                history["position"],
                history["kind"] != BACKUP,
                scan.is_head_folder(history),
                history["node"] not in unreachable,
                history["node"] == self._head,
            )

        by_run = grouped((history["run"], history) for history in distinct.values())
        for run_id, versions in by_run.items():
            if not any(history["state"].get("newer") for history in versions):
                scan.runs[run_id] = sorted(versions, key=rank, reverse=True)
        return scan

    def _end_superseded(self, scan: HistoryScan) -> None:
        """Stops the run in each outdated run folder, since the run has been continued on another head."""
        for history in scan.superseded():
            latest = scan.runs[history["run"]][0]
            with contextlib.suppress(Error):  # the folder was just deleted, or its node was just lost
                scan.hosts[history["node"]].remote(histories.supersede)(history, latest)

    def _end_abandoned(self, scan: HistoryScan) -> None:
        """Records an end for each unfinished run that was left behind on a former head.

        Users have seen these runs as ended, so they must not restart if that node becomes the head again.
        """
        for history in scan.all_histories():
            host = scan.hosts.get(history["node"])
            if not host or history["kind"] != FOLDER or scan.is_head_folder(history):
                continue

            state = history["state"]
            if not history["running"] and not state.get("ended"):
                with contextlib.suppress(Error):
                    abandon = host.remote(run_state.abandon)
                    abandon(history["path"], state["submission"], state["status"], state["message"])

    def _cache_on_head(self, scan: HistoryScan, changes: HeadRecord) -> None:
        """Stores the scan in the head's record, without the runs that the head's own folders describe."""
        kept = []
        for versions in scan.runs.values():
            rest_are_backups = all(history["kind"] == BACKUP for history in versions[1:])
            if not (scan.is_head_folder(versions[0]) and rest_are_backups):
                kept += versions

        record = changes | {"histories": kept}
        self.host(self._head).remote(head_record.store)(self._cluster, self._head, record)
        self._named = scan.names()


def _as_lost(history: History) -> History:
    """Returns a cached history as it is shown while its node does not answer: as not running."""
    return history | {"running": False, "state": histories.as_lost(history["state"], history["node"])}


def unreachable_error(history: History, error: Error) -> Error:
    """Returns the error for a run whose latest history is on a node that cannot be reached."""
    return Error(
        f"the latest history of {history['run']} is on {history['node']}: {error}\nIf that node is gone for "
        "good, take it out of the inventory to continue from what the other nodes have"
    )
