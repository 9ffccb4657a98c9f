"""The queue that Ray lacks. Without one, two jobs can each hold half of the GPUs for ever.

A runner's ticket is a locked file in the folder of Ray's session on the head, so it needs no server, and
it ends with its runner however that ends. Tickets are served in order; none overtakes another.
"""

import contextlib
import fcntl
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.node import boot

Resources = dict[str, float]


def fits(bundles: list[Resources], nodes: list[Resources]) -> bool:
    """Whether each bundle finds a node: the choosiest and largest first, each where it fits best."""
    left = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (bool(b.keys() - {"CPU", "GPU"}), _size(b)), reverse=True):
        room = [node for node in left if all(node.get(key, 0) >= need - 1e-6 for key, need in bundle.items())]
        if not room:
            return False
        node = min(room, key=_size)
        node.update({key: node.get(key, 0) - need for key, need in bundle.items()})
    return True


def _size(resources: Resources) -> tuple[float, float]:
    return resources.get("GPU", 0) + resources.get("NPU", 0), resources.get("CPU", 0)


def _words(bundles: list[Resources]) -> str:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    return " and ".join(f"{amount:g} {name}" for name, amount in sorted(total.items(), reverse=True))


class Ticket:
    def __init__(self, run_id: str, queued: float, bundles: list[Resources]) -> None:
        self._folder = Path(boot.raylet_flag("log_dir")).parent / "clusterctl-queue"
        self._folder.mkdir(exist_ok=True)
        self._path = self._folder / f"{queued:020.6f}-{run_id}.ticket"
        self._mine: dict[str, Any] = {"id": run_id, "bundles": bundles, "admitted": False}
        self._ray: Any = None
        with self._turn():
            self._file = self._path.open("w")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._save()

    def obstacle(self) -> str | None:
        """What the job waits for, in words; or None, and from then on it counts as running."""
        with self._turn():
            ahead = [
                ticket["id"]
                for path, ticket in self._others()
                if path < self._path and not ticket["admitted"]
            ]
        if ahead:
            return f"waits behind {ahead[-1]}"
        total, free = self._capacity()
        with self._turn():
            running = [ticket for _, ticket in self._others() if ticket["admitted"]]
            mine = self._mine["bundles"]
            # A job that was just admitted holds nothing yet, and one from another client has no ticket.
            if fits([bundle for ticket in running for bundle in ticket["bundles"]] + mine, total) and fits(
                mine, free
            ):
                self._mine["admitted"] = True
                self._save()
                self._ray.shutdown()
                return None
        holders = ", ".join(ticket["id"] for ticket in running) or "other clients of Ray"
        cause = f"in use by {holders}" if fits(mine, total) else "more than the live nodes have"
        return f"waits for {_words(mine)}: {cause}"

    def _capacity(self) -> tuple[list[Resources], list[Resources]]:
        import ray

        if not self._ray:
            self._ray = ray
            ray.init(log_to_driver=False, logging_level="error")
        total = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return total, list(ray._private.state.available_resources_per_node().values())

    def _others(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        for path in sorted(set(self._folder.glob("*.ticket")) - {self._path}):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield path, json.load(file)
                else:
                    path.unlink()

    def _save(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        print(json.dumps(self._mine), file=self._file, flush=True)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
