"""Backs up each checkpoint of a run, with the run's records, to other nodes.

Usage: `python -m clusterctl.runner.copies.backup_process FOLDER SPEC`. When its standard input closes, the
process makes a last backup and ends. It detaches itself, so that the last backup may outlast the runner.
node/runs/run_backups.py is the receiving side.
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
from clusterctl.node.files import copier, endpoints, file_io
from clusterctl.node.runs import history_order, run_backups, run_state
from clusterctl.node.runs.run_backups import BackupManifest, CopiedFiles
from clusterctl.node.runs.run_state import RunState
from clusterctl.runner import life_signs, nodes
from clusterctl.runner.copies.backups import DONE, saved

RETRY_SECONDS = 60
RECORDS = (protocol.JOB, protocol.METRICS, protocol.SAMPLES, protocol.LOG)
FOLDERS = (protocol.CODE, protocol.ATTEMPTS, STACKS)
STATE_KEYS = (
    "format",
    "name",
    "owner",
    "sweep",
    "sources",
    "submission",
    "settings",
    "started",
    "queued",
    "first_step",
    "cluster",
    *history_order.KEYS,
)
FAILURES = (OSError, Refusal, ray.exceptions.RayError)


class RunFiles:
    """A snapshot of the files that a resume needs: the latest and best checkpoints, the code and the records.

    The checkpoints' files are held open, since the trainer may delete them during the backup.
    """

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        state = run_state.read(folder)
        self.state = cast(RunState, {key: value for key, value in state.items() if key in STATE_KEYS})

        checkpoints = saved(folder / protocol.CHECKPOINTS)
        if not checkpoints:
            raise Refusal("the run's checkpoint has been deleted")
        self.step = max(checkpoints)
        latest = checkpoints[self.step]

        best = [path for step, path in saved(latest.parent / "best").items() if step <= self.step]
        self._open = {
            name: stack.enter_context(path.open("rb")) for name, path in self._list([latest, *best]).items()
        }
        if not all(path.is_dir() for path in (latest, *best)):  # a folder is renamed before it is emptied
            raise FileNotFoundError(latest)

        paths = {name: Path(f"/proc/self/fd/{file.fileno()}") for name, file in self._open.items()}
        # The records are listed after the checkpoint, so that they are never older than the checkpoint.
        paths |= self._list([folder / name for name in FOLDERS])
        paths |= {name: folder / name for name in RECORDS}
        self.source = endpoints.Files(paths)
        self.entries = self.source.entries()
        self.size = sum(entry["size"] for entry in self.entries.values())

    def _list(self, folders: list[Path]) -> dict[str, Path]:
        """Returns the files below these folders, by their names relative to the run folder."""
        paths = [folder / name for folder in folders for name in file_io.tree(folder)]
        found = {str(path.relative_to(self.folder)): path for path in paths}
        return {name: path for name, path in found.items() if "/__pycache__/" not in name}

    def check_room(self) -> None:
        """Raises a Refusal if this backup holds a deleted checkpoint open while the head's disk is short.

        A deleted file takes disk space for as long as it is open, and the next save may need that space.
        """
        deleted = any(not os.fstat(file.fileno()).st_nlink for file in self._open.values())
        if deleted and file_io.free_bytes(str(self.folder)) < 2 * self.size:
            raise Refusal(
                "checkpoints are saved faster than they are backed up, and the head's disk has no room "
                "to hold the old checkpoint during the next save"
            )

    def manifest(self, copied: CopiedFiles) -> BackupManifest:
        """Returns the manifest that completes a backup. Refuses if job.json changed during the backup."""
        if self.source.describe([protocol.JOB]) != {protocol.JOB: self.entries.get(protocol.JOB)}:
            raise Refusal(f"the run's {protocol.JOB} changed during the backup")
        state = self.state | {"ended": time.time()}
        return {"format": run_backups.FORMAT, "step": self.step, "state": state, "files": copied}


def send(run: RunFiles, remote: endpoints.Remote, runs: str) -> bool:
    """Replaces the run's backup in a node's `runs` folder. Returns False if it shares the head's disk."""
    wanted = {name: copier.version(entry) for name, entry in run.entries.items()}
    staging = remote(run_backups.begin)(runs, run.folder.name, wanted, run.state, run.step)
    if staging is None:
        return False

    target = endpoints.CopyTarget(staging["folder"], remote)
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


class BackupWriter:
    """Backs up a run's latest checkpoint to as many other nodes as `checkpoint.copies` asks for."""

    def __init__(self, folder: Path, spec: CopiesSpec) -> None:
        self._folder = folder
        self._count = spec["count"]
        self._candidates = dict(spec["folders"])  # in the order in which they are tried
        self._said: set[str] = set()

    def copy(self) -> bool:
        """Makes one round of backups. Returns True if enough nodes have one, or no further node could."""
        holders = list[str]()
        causes = list[str]()
        try:
            with contextlib.ExitStack() as stack:
                run = RunFiles(self._folder, stack)
                live = {name: node_id for node_id, name in nodes.others().items()}
                for name in [*self._candidates]:
                    if len(holders) < self._count:
                        self._try(run, name, live.get(name), holders, causes)
        except FileNotFoundError:  # the next checkpoint has just replaced this one
            return False
        except FAILURES as error:
            causes.append(nodes.cause(error))

        if holders:
            self._say(records.note, f"the checkpoint of step {run.step} has a backup on {', '.join(holders)}")
        short = bool(causes) and len(holders) < self._count
        if short:
            self._say(records.warn, f"the run has fewer backups than checkpoint.copies: {'; '.join(causes)}")
        return not short

    def _try(
        self, run: RunFiles, name: str, node_id: str | None, holders: list[str], causes: list[str]
    ) -> None:
        """Sends the backup to one node, and appends the node to `holders`, or its failure to `causes`.

        A node that fails is tried last from then on. A node that shares the head's disk is never tried again.
        """
        try:
            if not node_id:
                raise Refusal("the node is offline")
            if send(run, nodes.on(node_id, run.size), self._candidates[name]):
                holders.append(name)
            else:
                del self._candidates[name]
        except FAILURES as error:
            causes.append(f"{name}: {nodes.cause(error)}")
            self._candidates[name] = self._candidates.pop(name)

    def _say(self, how: Callable[[str], None], text: str) -> None:
        """Prints a note or a warning for the run's log, unless the same text was printed before."""
        if text not in self._said:
            self._said.add(text)
            with contextlib.suppress(OSError):  # the runner has ended
                how(text)


def main(folder: Path, spec: CopiesSpec) -> None:
    """Backs up each new checkpoint until standard input closes, and then makes a last backup."""
    life_signs.show()
    nodes.connect()
    os.nice(5)
    writer = BackupWriter(folder, spec)

    tried = None
    retry = float("inf")
    while not select.select([sys.stdin], [], [], 0 if tried is None else 0.5)[0]:
        latest = max(saved(folder / protocol.CHECKPOINTS), default=-1)
        if latest != tried or time.monotonic() > retry:
            tried = latest
            is_complete = writer.copy()
            retry = float("inf") if is_complete else time.monotonic() + RETRY_SECONDS
    writer.copy()


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    with contextlib.suppress(BrokenPipeError):  # the runner has ended
        try:
            main(Path(sys.argv[1]), json.loads(sys.argv[2]))
            print(DONE, flush=True)  # the runner need not wait for Ray's shutdown
        except Exception as error:  # the runner starts another
            records.warn(f"the run's backup process failed: {nodes.cause(error)}")
