"""`python -m clusterctl.runner.copies.backup_process FOLDER SPEC`: copies each checkpoint and the
records to other nodes.

When its standard input closes, it makes a last copy and ends. It detaches itself, so that this may outlast
the runner. node/runs/run_backups.py is the receiving side.
"""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import ray

from clusterctl.common.runfolder import protocol, records
from clusterctl.common.runfolder.spec import STACKS, CopiesSpec
from clusterctl.node import Refusal
from clusterctl.node.files import copier, file_io
from clusterctl.node.runs import history_order, run_backups, run_state
from clusterctl.node.runs.run_backups import CopiedFiles, CopyManifest
from clusterctl.node.runs.run_state import RunState
from clusterctl.runner import life_signs, nodes
from clusterctl.runner.copies.backups import DONE, saved

RETRY_SECONDS = 60
RECORDS = (protocol.JOB, protocol.METRICS, protocol.SAMPLES, protocol.LOG)
FOLDERS = (protocol.CODE, protocol.ATTEMPTS, STACKS)
STATE_KEYS = (
    *("format", "name", "owner", "sweep", "sources", "submission", "settings", "started", "queued"),
    *("first_step", "cluster", *history_order.KEYS),
)
FAILURES = (OSError, Refusal, ray.exceptions.RayError)


class RunFiles:
    """What a resume needs, as it is now. The checkpoints' files are open, since the trainer deletes them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self.state = cast(RunState, {k: v for k, v in run_state.read(folder).items() if k in STATE_KEYS})
        self.step, latest = max(saved(folder / protocol.CHECKPOINTS).items(), default=(0, None))
        if not latest:
            raise Refusal("its checkpoint has been deleted")
        best = [path for step, path in saved(latest.parent / "best").items() if step <= self.step]
        self._open = {
            name: stack.enter_context(path.open("rb")) for name, path in self._list([latest, *best]).items()
        }
        if not all(path.is_dir() for path in (latest, *best)):  # a folder is renamed before it is emptied
            raise FileNotFoundError(latest)
        paths = {name: Path(f"/proc/self/fd/{file.fileno()}") for name, file in self._open.items()}
        # Listed after the checkpoint, the records are never behind it.
        paths |= self._list([folder / name for name in FOLDERS]) | {name: folder / name for name in RECORDS}
        self.source = copier.Files(paths)
        self.entries = self.source.entries()
        self.size = sum(entry["size"] for entry in self.entries.values())

    def _list(self, folders: list[Path]) -> dict[str, Path]:
        paths = [folder / name for folder in folders for name in file_io.tree(folder)]
        found = {str(path.relative_to(self.folder)): path for path in paths}
        return {name: path for name, path in found.items() if "/__pycache__/" not in name}

    def check_room(self) -> None:
        """A deleted file takes room while it is open, which the next save may need."""
        deleted = any(not os.fstat(file.fileno()).st_nlink for file in self._open.values())
        if deleted and file_io.free_bytes(str(self.folder)) < 2 * self.size:
            raise Refusal(
                "checkpoints come faster than they are copied, and the head has no room for a third"
            )

    def manifest(self, copied: CopiedFiles) -> CopyManifest:
        if self.source.describe([protocol.JOB]) != {protocol.JOB: self.entries.get(protocol.JOB)}:
            raise Refusal(f"its {protocol.JOB} changed meanwhile")
        state = self.state | {"ended": time.time()}
        return {"format": run_backups.FORMAT, "step": self.step, "state": state, "files": copied}


def send(run: RunFiles, remote: copier.Remote, runs: str) -> bool:
    """Replace the copy in a node's folder `runs`. Returns False if that node shares the head's disk."""
    wanted = {name: copier.version(entry) for name, entry in run.entries.items()}
    staging = remote(run_backups.begin)(runs, run.folder.name, wanted, run.state, run.step)
    if staging is None:
        return False
    target = copier.CopyTarget(staging["folder"], remote)
    kept = staging["kept"]
    lacking = {name: entry for name, entry in run.entries.items() if name not in kept}
    try:
        result = copier.copy(run.source, target, lacking, verify=True, advance=lambda _: run.check_room())
        copied, sent = run_backups.checked(result.require())
        remote(run_backups.commit)(target.root, run.manifest(kept | copied), sent)
    except (OSError, Refusal):  # after a lost connection, the next try goes on with what has arrived
        remote(run_backups.abandon)(target.root)
        raise
    return True


class Copier:
    def __init__(self, folder: Path, spec: CopiesSpec) -> None:
        self._folder = folder
        self._count = spec["count"]
        self._candidates = dict(spec["folders"])  # in the order in which they are tried
        self._said: set[str] = set()

    def copy(self) -> bool:
        """Returns whether as many nodes as can be have the latest checkpoint."""
        holders = list[str]()
        causes = list[str]()
        try:
            with contextlib.ExitStack() as stack:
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
        short = bool(causes) and len(holders) < self._count
        if short:
            self._say(records.warn, f"the run has fewer copies than checkpoint.copies: {'; '.join(causes)}")
        return not short

    def _try(
        self, run: RunFiles, name: str, node_id: str | None, holders: list[str], causes: list[str]
    ) -> None:
        """A node that fails is tried last from then on, and one that shares the head's disk never again."""
        try:
            if not node_id:
                raise Refusal("it is not alive")
            if send(run, nodes.on(node_id, run.size), self._candidates[name]):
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
    life_signs.show()
    nodes.connect()
    os.nice(5)
    copies = Copier(folder, spec)
    tried = None
    retry = float("inf")
    while not select.select([sys.stdin], [], [], 0 if tried is None else 0.5)[0]:
        latest = max(saved(folder / protocol.CHECKPOINTS), default=-1)
        if latest != tried or time.monotonic() > retry:
            tried = latest
            retry = float("inf") if copies.copy() else time.monotonic() + RETRY_SECONDS
    copies.copy()


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    with contextlib.suppress(BrokenPipeError):  # the runner has ended
        try:
            main(Path(sys.argv[1]), json.loads(sys.argv[2]))
            print(DONE, flush=True)  # the runner need not wait for Ray's shutdown
        except Exception as error:  # the runner starts another
            records.warn(f"the run's copier failed: {nodes.cause(error)}")
