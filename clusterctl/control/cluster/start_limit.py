"""Limits how many nodes on one physical machine start Ray at once.

Such nodes, for example containers, share the machine's cores, and Ray would time out if all started together.
"""

import threading

from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ssh.fleet import grouped

STARTS_FOR_EACH_CORE = 2


class StartLimiter:
    """Gives the nodes of each physical machine a shared semaphore that limits their simultaneous starts."""

    def __init__(self, nodes: Nodes) -> None:
        self.later: set[str] = set()  # the workers that must wait before they start
        self._turns: dict[str, threading.Semaphore] = {}

        # Nodes with the same boot ID share a kernel, and so a machine.
        boot_ids = {name: nodes.facts[name]["machine"].split()[0] for name in nodes.hosts}
        machines = grouped((boot_id, name) for name, boot_id in boot_ids.items())
        for names in machines.values():
            cores = max(nodes.facts[name]["cpus"] for name in names)
            limit = STARTS_FOR_EACH_CORE * max(2, cores)
            self._turns |= dict.fromkeys(names, threading.Semaphore(limit))

            to_start = [name for name in names if name != nodes.inventory.head and not nodes.running(name)]
            self.later.update(to_start[limit:])

    def turn(self, name: str) -> threading.Semaphore:
        """Returns the semaphore that must be held from the start of the node's Ray until that
        Ray is healthy.
        """
        return self._turns[name]
