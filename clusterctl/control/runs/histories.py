"""Finds the latest history of each run, on whichever node it lies.

A scan asks all nodes. The head keeps its result, so that most commands ask only the head.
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
    """The runs folder that `node` has as the head, without shared storage."""
    return f"{inventory.data_dir(node).rstrip('/')}/runs"


@dataclass
class HistoryScan:
    """The histories of each run that has more than its folder on the head, the latest first."""

    head: str
    runs: dict[str, list[History]]
    hosts: dict[str, Host]  # the nodes that answered
    unreachable: Failures

    def is_head_folder(self, history: History) -> bool:
        """Whether it is the run's folder on the head."""
        return (history["node"], history["kind"]) == (self.head, FOLDER)

    def names(self) -> dict[str, History]:
        """Returns each run's latest history by its ID unless that is at home, and each folder as ID@NODE."""
        named = {
            run: found[0] for run, found in self.runs.items() if found and not self.is_head_folder(found[0])
        }
        counts: Counter[str] = Counter()
        for history in (one for found in self.runs.values() for one in found if one["kind"] != BACKUP):
            name = f"{history['run']}@{history['node']}"
            counts[name] += 1
            named[name + f".{counts[name]}" * (counts[name] > 1)] = history
        return named

    def name_of(self, history: History) -> str:
        return next(name for name, one in self.names().items() if one is history and name != history["run"])

    def earlier(self) -> list[History]:
        """Returns each run folder that is not its run's latest history, whether it was set aside or not."""
        return [one for found in self.runs.values() for one in found[1:] if one["kind"] != BACKUP]

    def superseded(self) -> list[History]:
        """Returns the earlier histories that a head could go on with, on the nodes that answered."""
        return [one for one in self.earlier() if one["kind"] == FOLDER and one["node"] in self.hosts]


class Histories:
    """The histories on the nodes of a cluster without shared storage."""

    def __init__(self, inventory: Inventory, fleet: Fleet) -> None:
        self.inventory = inventory
        self._fleet = fleet
        self._cluster = inventory.cluster.name
        self._head = inventory.head
        self._hosts: dict[str, Host] = {}
        self._named: dict[str, History] | None = None

    @classmethod
    def of(cls, inventory: Inventory, fleet: Fleet) -> "Histories | None":
        """Returns None where a run has one folder, whichever node is the head."""
        return None if inventory.cluster.storage or inventory.cluster.address else cls(inventory, fleet)

    def host(self, name: str) -> Host:
        if name not in self._hosts:
            self._hosts[name] = self._fleet.one(name, self.inventory.login(name))
        return self._hosts[name]

    def named(self, name: str) -> History | None:
        """Returns the history that a run's ID or ID@NODE means, or None for the run's folder on the head."""
        return (self.names() if self._named is None else self._named).get(name)

    def elsewhere(self) -> dict[str, History]:
        """Returns the latest history of each run for which that is not its folder on the head."""
        return {name: history for name, history in self.names().items() if name == history["run"]}

    def names(self) -> dict[str, History]:
        """Like `HistoryScan.names`. The nodes are asked only if the head's record is out of date."""
        record = self._record()
        if record["fresh"]:
            found = [one for one in record.get("histories", []) if one["node"] != self._head]
            runs = [one["run"] for one in record.get("histories", [])]
            scan = self._ordered(found + (self._ask_head(runs) if runs else []), {}, {})
        else:
            scan = self.scan()
            for name, error in scan.unreachable.items():
                console.warn(f"{name} may hold later work of these runs, and cannot be asked: {error}")
        self._named = scan.names()
        return self._named

    def _record(self) -> HeadRecord:
        return self.host(self._head).remote(head_record.read)(self._cluster, self._head)

    def scan(self, unreachable: Failures | None = None, peers: list[str] | None = None) -> HistoryScan:
        """Ask the nodes, end each history that has a later one, and tell the head.

        `up` gives the other nodes' IPs as `peers`, once it has stopped every other head that it can reach.
        """
        silent = dict(unreachable or {})
        record = self._record()
        asked = [name for name in self.inventory.managed if name not in silent]
        hosts, failures = self._fleet.open_nodes(self.inventory, asked)
        found, other_heads, unread = self._ask(hosts)
        silent |= failures | unread
        found += [_as_remembered(one) for one in record.get("histories", []) if one["node"] in silent]
        found += self._ask_head([one["run"] for one in found])
        scan = self._ordered(found, {name: hosts[name] for name in hosts if name not in silent}, silent)
        self._end_superseded(scan)
        changes = HeadRecord(settled=not other_heads and (record["settled"] or not silent))
        if peers is not None:
            self._end_abandoned(scan)
            changes = HeadRecord(settled=not other_heads, peers=peers)
        self._remember(scan, changes)
        return scan

    def _ask(self, hosts: dict[str, Host]) -> tuple[list[History], bool, Failures]:
        """Returns the histories on the other nodes, whether one of them runs as a head, and the failures."""
        others = [host for name, host in hosts.items() if name != self._head]
        at_home = self.host(self._head).remote(histories.identities)(self._runs_dir(self._head))

        def ask(host: Host) -> tuple[list[History], bool]:
            is_head = host.remote(head_record.outdate)(self._cluster, host.name)
            find = host.remote(histories.find)
            return find(self._runs_dir(host.name), self._cluster, host.name, skip=at_home), is_head

        answers, failures = each(others, ask)
        found = [history for name in sorted(answers) for history in answers[name][0]]
        return found, any(is_head for _, is_head in answers.values()), failures

    def _ask_head(self, runs: list[str]) -> list[History]:
        """The head is asked last, so that a run's folder is never seen behind its own backup."""
        find = self.host(self._head).remote(histories.find)
        return find(self._runs_dir(self._head), self._cluster, self._head, runs)

    def _runs_dir(self, node: str) -> str:
        return runs_dir(self.inventory, node)

    def _ordered(self, found: list[History], hosts: dict[str, Host], silent: Failures) -> HistoryScan:
        """Of nodes that share a disk, the last one given stands for it."""
        scan = HistoryScan(self._head, {}, hosts, silent)
        known = (one for one in found if one["node"] in self.inventory.managed)
        distinct = {(one["run"], one["identity"]): one for one in known}.values()

        def rank(one: History) -> tuple[object, ...]:
            nearness = scan.is_head_folder(one), one["node"] not in silent, one["node"] == self._head
            return one["position"], one["kind"] != BACKUP, nearness

        for run, own in grouped((one["run"], one) for one in distinct).items():
            if not any(one["state"].get("newer") for one in own):
                scan.runs[run] = sorted(own, key=rank, reverse=True)
        return scan

    def _end_superseded(self, scan: HistoryScan) -> None:
        for history in scan.superseded():
            latest = scan.runs[history["run"]][0]
            with contextlib.suppress(Error):  # it has just been deleted, or its node has just been lost
                scan.hosts[history["node"]].remote(histories.supersede)(history, latest)

    def _end_abandoned(self, scan: HistoryScan) -> None:
        """A former head's runs have been shown as ended, so they must not go on if it is the head again."""
        for history in (one for found in scan.runs.values() for one in found if one["kind"] == FOLDER):
            host = scan.hosts.get(history["node"])
            state = history["state"]
            if (
                host
                and not scan.is_head_folder(history)
                and not history["running"]
                and not state.get("ended")
            ):
                with contextlib.suppress(Error):
                    abandon = host.remote(run_state.abandon)
                    abandon(history["path"], state["submission"], state["status"], state["message"])

    def _remember(self, scan: HistoryScan, changes: HeadRecord) -> None:
        def is_plain(found: list[History]) -> bool:
            return scan.is_head_folder(found[0]) and all(one["kind"] == BACKUP for one in found[1:])

        kept = [one for found in scan.runs.values() if not is_plain(found) for one in found]
        record = changes | {"histories": kept}
        self.host(self._head).remote(head_record.store)(self._cluster, self._head, record)
        self._named = scan.names()


def _as_remembered(history: History) -> History:
    """Returns what is known of a history whose node does not answer."""
    return history | {"running": False, "state": histories.as_lost(history["state"], history["node"])}


def unreachable_error(history: History, error: Error) -> Error:
    return Error(
        f"the latest history of {history['run']} is on {history['node']}: {error}\nIf that node is gone for "
        "good, take it out of the inventory to go on with what is left"
    )
