"""Limits how many nodes on one machine start at once. They share its cores, and Ray would time out."""

import threading

from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ssh.fleet import grouped

STARTS_FOR_EACH_CORE = 2


class StartLimiter:
    def __init__(self, nodes: Nodes) -> None:
        machines = grouped((nodes.facts[name]["machine"].split()[0], name) for name in nodes.hosts)
        self.later: set[str] = set()  # the workers that wait for a turn
        self._turns: dict[str, threading.Semaphore] = {}
        for names in machines.values():  # the nodes that share a kernel, by its boot ID
            room = STARTS_FOR_EACH_CORE * max(2, *(nodes.facts[name]["cpus"] for name in names))
            self._turns |= dict.fromkeys(names, threading.Semaphore(room))
            waiting = [name for name in names if name != nodes.inventory.head and not nodes.running(name)]
            self.later.update(waiting[room:])

    def turn(self, name: str) -> threading.Semaphore:
        """Returns the semaphore to hold until the node's Ray answers."""
        return self._turns[name]
