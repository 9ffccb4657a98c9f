"""How Ray hands out one node's GPUs, in files that all processes of a test share."""

import contextlib
import fcntl
import sys

from clusterctl.node.gpus import gpu_broker

GPU_COUNT = 3
HURRIED = {
    "__main__": {"ROUND_SECONDS": 0.04, "QUICK_SECONDS": 0.02},
    "clusterctl.runner.gpus.pool": {"CALL_SECONDS": 0.2, "FROZEN_SECONDS": 1.5, "START_SECONDS": 3},
    "clusterctl.runner.gpus.broker": {
        "QUICK_SWEEP_SECONDS": 0.1,
        "SLOW_SWEEP_SECONDS": 0.5,
        "PATIENCE_SECONDS": 0.3,
    },
    "clusterctl.runner.gpus.ledger": {"SWAP_SECONDS": 0.3},
}
HURRIED["clusterctl.runner.gpus.pool"] |= {"RESTART_SECONDS": 0.1}
HURRIED["clusterctl.runner.gpus.broker"] |= {
    "KILL_SECONDS": 1,
    "MIN_DEMAND_SECONDS": 0.2,
    "MAX_DEMAND_SECONDS": 2,
}


def hurry():
    """Shortens the broker's times, in its own process."""
    for module, times in HURRIED.items():
        assert times.keys() <= vars(sys.modules[module]).keys()
        vars(sys.modules[module]).update(times)


class Scheduler:
    """A process holds a GPU by a lock on its slot, and a placement group by a file that names it."""

    def __init__(self, folder):
        self.folder = folder
        self.gpus = [f"{folder.parent.name}-{gpu}" for gpu in range(GPU_COUNT)]

    def raylet(self):
        return int((self.folder / "raylet").read_text())

    @contextlib.contextmanager
    def _idle(self):
        with (self.folder / "mutex").open("w") as mutex:
            fcntl.flock(mutex, fcntl.LOCK_EX)
            withheld = {file.read_text() for file in self.folder.glob("group-*")}
            free = (gpu for gpu in self.gpus if not gpu_broker.is_locked(self.folder / gpu))
            yield [gpu for gpu in free if gpu not in withheld]

    def idle_count(self):
        with self._idle() as idle:
            return len(idle)

    def withhold(self, group):
        with self._idle() as idle:
            if idle:
                (self.folder / "new").write_text(idle[0])
                (self.folder / "new").rename(group)

    def remove(self, group):
        with self._idle():
            group.unlink(missing_ok=True)

    def take(self, count):
        """Returns the locked slot of each of the lowest idle GPUs, or {} if there are too few."""
        with self._idle() as idle:
            slots = {gpu: (self.folder / gpu).open("w") for gpu in idle[:count] if len(idle) >= count}
            for slot in slots.values():
                fcntl.flock(slot, fcntl.LOCK_EX)
            return slots

    def has_demand(self):
        return any(map(gpu_broker.is_locked, self.folder.glob("demand-*")))
