"""Nodes that are containers on one machine share its cores. Too many starts at once meet Ray's time-outs."""

import threading
from collections import defaultdict

from clusterctl.cluster.site import Site

STARTS_FOR_EACH_CORE = 2


class Waves:
    def __init__(self, site: Site) -> None:
        crowds = defaultdict(list)
        for name in site.hosts:
            crowds[site.facts[name]["machine"].split()[0]].append(name)  # by the kernel's boot ID
        self.later: set[str] = set()  # the workers that wait for a turn
        self._turns: dict[str, threading.Semaphore] = {}
        for names in crowds.values():
            room = STARTS_FOR_EACH_CORE * max(2, *(site.facts[name]["cpus"] for name in names))
            self._turns |= dict.fromkeys(names, threading.Semaphore(room))
            waiting = [name for name in names if name != site.inventory.head and not site.running(name)]
            self.later.update(waiting[room:])

    def turn(self, name: str) -> threading.Semaphore:
        """To be held until the node's Ray answers."""
        return self._turns[name]
