"""The job queue, which Ray lacks. Without one, two jobs can each hold half of the GPUs for ever.

A runner's ticket is a locked file in the folder of Ray's session on the head. So the queue needs no server,
and a ticket lapses when its runner ends in any way. Tickets are admitted first come, first served.
"""

import contextlib
import fcntl
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.node import boot

Amounts = dict[str, float]


def fits(bundles: list[Amounts], nodes: list[Amounts]) -> bool:
    """Returns whether all bundles fit, by best fit: those with custom resources first, then by size."""
    left = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (bool(b.keys() - {"CPU", "GPU"}), _size(b)), reverse=True):
        room = [node for node in left if all(node.get(key, 0) >= need - 1e-6 for key, need in bundle.items())]
        if not room:
            return False
        node = min(room, key=_size)
        node.update({key: node.get(key, 0) - need for key, need in bundle.items()})
    return True


def _size(resources: Amounts) -> tuple[float, float]:
    return resources.get("GPU", 0) + resources.get("NPU", 0), resources.get("CPU", 0)


def _describe(bundles: list[Amounts]) -> str:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    return " and ".join(f"{amount:g} {name}" for name, amount in sorted(total.items(), reverse=True))


class Ticket:
    def __init__(self, run_id: str, queued: float, bundles: list[Amounts]) -> None:
        self._folder = Path(boot.raylet_flag("log_dir")).parent / "clusterctl-queue"
        self._folder.mkdir(exist_ok=True)
        self._path = self._folder / f"{queued:020.6f}-{run_id}.ticket"
        self._mine: dict[str, Any] = {"id": run_id, "bundles": bundles, "admitted": False}
        with self._locked():
            self._file = self._path.open("w")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                self._save()
            except OSError:
                self._path.unlink()
                raise

    def obstacle(self) -> str | None:
        """Returns a message that says what the job waits for, or admits the job and returns None."""
        with self._locked():
            waiting = {path: ticket["id"] for path, ticket in self._others() if not ticket["admitted"]}
        if ahead := [run_id for path, run_id in waiting.items() if path < self._path]:
            return f"waits behind {ahead[-1]}"
        import ray

        if not ray.is_initialized():
            ray.init(log_to_driver=False, logging_level="error")
        total = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            free = list(ray._private.state.available_resources_per_node().values())
        except AttributeError:  # without this private part of Ray, only the tickets count
            free = total
        with self._locked():
            running = [ticket for _, ticket in self._others() if ticket["admitted"]]
            mine = self._mine["bundles"]
            # A job that was just admitted holds nothing yet, and one from another client has no ticket.
            held = [bundle for ticket in running for bundle in ticket["bundles"]]
            if fits(held + mine, total) and fits(mine, free):
                self._mine["admitted"] = True
                self._save()
                ray.shutdown()
                return None
        holders = ", ".join(ticket["id"] for ticket in running) or "other clients of Ray"
        cause = f"in use by {holders}" if fits(mine, total) else "more than the live nodes have"
        return f"waits for {_describe(mine)}: {cause}"

    def requeue(self, bundles: list[Amounts] | None = None) -> None:
        with self._locked():
            self._mine |= {"bundles": bundles or self._mine["bundles"], "admitted": False}
            self._save()
            self._file.truncate()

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
        print(json.dumps(self._mine), file=self._file, end=" ", flush=True)  # in place, so on a full disk too

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
