"""`python -m clusterctl.runner.copier FOLDER SPEC`: copies each checkpoint and the records to other nodes.

When its standard input closes, it makes a last copy and ends. It detaches itself, so that this may outlast
the runner. node/run_copies.py is the receiving side.
"""

import contextlib
import hashlib
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import ray

from clusterctl.node import Refusal, files, paths, run_copies, run_state
from clusterctl.node.run_copies import CopiedFiles, CopyManifest
from clusterctl.runfolder import protocol, records
from clusterctl.runfolder.spec import STACKS, CopiesSpec
from clusterctl.runner import nodes
from clusterctl.runner.copies import saved

R = TypeVar("R")

CALL_SECONDS, LOCK_SECONDS, RETRY_SECONDS = 600, 4 * 3600, 60
RECORDS = (protocol.JOB, protocol.METRICS, protocol.SAMPLES, protocol.LOG)
FOLDERS = (protocol.CODE, protocol.ATTEMPTS, STACKS)
STATE_KEYS = ("format", "name", "owner", "sweep", "sources", "submission", "settings", "started", "queued")
FAILURES = (OSError, Refusal, ray.exceptions.RayError)


class RunFiles:
    """What a resume needs, as it is now. The checkpoints' files are open, since the trainer deletes them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.state = folder, run_state.read(folder)
        self.step, latest = max(saved(folder / protocol.CHECKPOINTS).items(), default=(0, None))
        if not latest:
            raise Refusal("its checkpoint has been deleted")
        best = [path for step, path in saved(latest.parent / "best").items() if step <= self.step]
        self.listing = self._list([latest, *best])
        self._open = {name: stack.enter_context((folder / name).open("rb")) for name in self.listing}
        if not all(path.is_dir() for path in (latest, *best)):  # a folder is renamed before it is emptied
            raise FileNotFoundError(latest)
        self._size = sum(size for size, _ in self.listing.values())
        # Listed after the checkpoint, the records are never behind it.
        self.listing |= self._list([folder / name for name in FOLDERS])
        self.listing |= {name: _facts(folder / name) for name in RECORDS if (folder / name).exists()}

    def _list(self, folders: list[Path]) -> dict[str, list[int]]:
        trees = {below.relative_to(self.folder): files.tree(below) for below in folders}
        found = {str(below / name): facts for below, tree in trees.items() for name, facts in tree.items()}
        return {name: facts for name, facts in found.items() if "/__pycache__/" not in name}

    def read(self, name: str, copied: CopiedFiles) -> Iterator[bytes]:
        """Yields the file, and then enters it in `copied`."""
        digest, size, facts = hashlib.sha256(), 0, self.listing[name]
        with contextlib.ExitStack() as stack:
            file = self._open.get(name) or stack.enter_context((self.folder / name).open("rb"))
            while piece := os.pread(file.fileno(), min(files.PIECE, facts[0] - size), size):
                self._check_room(file)
                digest.update(piece)
                size += len(piece)
                yield piece
        copied[name] = {"source": facts, "size": size, "sha256": digest.hexdigest()}

    def _check_room(self, file: IO[bytes]) -> None:
        """A deleted file takes room while it is open, which the next save may need."""
        if not os.fstat(file.fileno()).st_nlink and files.free_bytes(str(self.folder)) < 2 * self._size:
            raise Refusal(
                "checkpoints come faster than they are copied, and the head has no room for a third"
            )

    def manifest(self, copied: CopiedFiles) -> CopyManifest:
        if _facts(self.folder / protocol.JOB) != self.listing[protocol.JOB]:
            raise Refusal(f"its {protocol.JOB} changed meanwhile")
        kept = (*STATE_KEYS, "attempt", "first_step", "cluster")
        state = {key: value for key, value in self.state.items() if key in kept} | {"ended": time.time()}
        return {"format": run_copies.FORMAT, "step": self.step, "state": cast(Any, state), "files": copied}


def _facts(file: Path) -> list[int]:
    facts = file.stat()
    return [facts.st_size, facts.st_mtime_ns]


def send(run: RunFiles, node_id: str, runs: str) -> bool:
    """Replace a node's copy. Returns False if that node shares the head's disk."""

    def call(function: Callable[..., R], *args: Any) -> R:
        return ray.get(nodes.start(node_id, function, *args), timeout=CALL_SECONDS)

    copy = f"{runs}/{run_copies.COPIES}/{run.folder.name}"
    copied = call(run_copies.begin, runs, run.folder.name, run.listing, run.state.get("submission"))
    if copied is None:
        return False
    try:
        lacking = [name for name in run.listing if name not in copied]
        for sizes, data in run_copies.batches(lacking, lambda name: run.read(name, copied)):
            call(run_copies.append, f"{copy}/{run_copies.NEXT}", sizes, data)
        manifest = run.manifest(copied)
    except (OSError, Refusal):  # on the head, where `rm` may have deleted the run
        call(files.delete, f"{copy}/{run_copies.NEXT}" if run.folder.exists() else copy)
        raise
    call(run_copies.commit, copy, manifest)
    return True


class Copier:
    def __init__(self, folder: Path, spec: CopiesSpec) -> None:
        self._folder, self._count = folder, spec["count"]
        self._candidates = dict(spec["folders"])  # in the order in which they are tried
        self._said: set[str] = set()

    def copy(self) -> bool:
        """Returns whether as many nodes as can be have the latest checkpoint."""
        holders, causes = list[str](), list[str]()
        try:
            with (self._folder / protocol.LOG).open("r+b") as lock, contextlib.ExitStack() as stack:
                paths.await_lock(
                    lock.fileno(), LOCK_SECONDS, "the copier of an earlier attempt has not ended"
                )
                run, live = RunFiles(self._folder, stack), {name: at for at, name in nodes.others().items()}
                for name in [*self._candidates]:
                    if len(holders) < self._count:
                        self._try(run, name, live.get(name), holders, causes)
        except FileNotFoundError:  # the next checkpoint has just replaced this one
            return False
        except FAILURES as error:
            causes.append(nodes.cause(error))
        if holders:
            self._say(records.note, f"the checkpoint of step {run.step} has a copy on {', '.join(holders)}")
        if short := bool(causes) and len(holders) < self._count:
            self._say(records.warn, f"the run has fewer copies than checkpoint.copies: {'; '.join(causes)}")
        return not short

    def _try(
        self, run: RunFiles, name: str, node_id: str | None, holders: list[str], causes: list[str]
    ) -> None:
        """A node that fails is tried last from then on, and one that shares the head's disk never again."""
        try:
            if not node_id:
                raise Refusal("it is not alive")
            if send(run, node_id, self._candidates[name]):
                holders.append(name)
            else:
                del self._candidates[name]
        except FAILURES as error:
            causes.append(f"{name}: {nodes.cause(error)}")
            self._candidates[name] = self._candidates.pop(name)

    def _say(self, how: Callable[[str], None], text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            with contextlib.suppress(OSError):  # the runner has ended
                how(text)


def main(folder: Path, spec: CopiesSpec) -> None:
    nodes.connect()
    os.nice(5)
    copier, tried, retry = Copier(folder, spec), None, float("inf")
    while not select.select([sys.stdin], [], [], 0 if tried is None else 0.5)[0]:
        latest = max(saved(folder / protocol.CHECKPOINTS), default=-1)
        if latest != tried or time.monotonic() > retry:
            tried, retry = latest, float("inf") if copier.copy() else time.monotonic() + RETRY_SECONDS
    copier.copy()


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    try:
        main(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except Exception as error:  # the run goes on without it
        records.warn(f"no more copies of the run are made: {nodes.cause(error)}")
    os.close(sys.stdout.fileno())  # the runner need not wait for Ray's shutdown
