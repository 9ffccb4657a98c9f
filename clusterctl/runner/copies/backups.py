"""Starts, restarts and ends the process that backs up a run to other nodes. See backup_process.py."""

import json
import os
import sys
import threading
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node import Refusal
from clusterctl.node.host import procs
from clusterctl.runner import life_signs
from clusterctl.runner.record.folder import RunFolder

MARK = "CLUSTERCTL_COPIER_OF"  # a variable of the backup process, which holds its run folder
DONE = "done"  # the last line that the backup process prints
END_SECONDS = 15  # for the last backup. A longer one goes on after the run has ended and freed its GPUs
SILENT_AT_END_SECONDS = 5  # after which the process counts as frozen, while the run waits to end
LONGEST_PAUSE = 30  # seconds before a failed backup process is started again
LAST_TRIES = 3  # how many backup processes may fail once the run has ended


def saved(folder: Path) -> dict[int, Path]:
    """Returns the built-in trainer's complete checkpoints in `folder`, by step."""
    checkpoints = {}
    for path in folder.glob("step-*"):
        step = path.name.removeprefix("step-")
        if step.isdecimal():
            checkpoints[int(step)] = path
    return checkpoints


class BackupKeeper:
    """Keeps a backup process running for one run, and restarts the process if it dies or freezes.

    The process starts only at the first checkpoint, so a run with no checkpoint pays nothing.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._spec = spec
        self._folder = folder
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        """Starts watching for checkpoints, if the job asks for backups."""
        if "copies" in self._spec:
            self._thread.start()

    def finish(self) -> None:
        """Asks for a backup of the last checkpoint and the final records, and waits up to END_SECONDS."""
        if not self._thread.is_alive():
            return
        self._ended.set()
        self._thread.join(END_SECONDS)
        if self._thread.is_alive():
            self._folder.log(f"{protocol.NOTE}the last backup to another node goes on in the background")

    def _keep(self) -> None:
        """Waits for the first checkpoint, then runs backup processes until the last backup is made."""
        checkpoints = self._folder.path / protocol.CHECKPOINTS
        while not self._ended.wait(0.5) and not saved(checkpoints):
            pass

        pause = 1
        tries = LAST_TRIES
        while saved(checkpoints):
            fault = self._run_process()
            if not fault:
                return

            if self._ended.is_set():
                tries -= 1
            sequel = "starting another" if tries else "the last checkpoint may have no backup"
            self._folder.log(f"{protocol.WARNING}the run's backup process {fault}; {sequel}")
            if not tries:
                return
            self._ended.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _run_process(self) -> str | None:
        """Runs one backup process. Returns None after its last backup, or else a phrase on how it failed."""
        folder = str(self._folder.path)
        command = [
            sys.executable,
            "-m",
            "clusterctl.runner.copies.backup_process",
            folder,
            json.dumps(self._spec["copies"]),
        ]
        env = os.environ | {MARK: folder}
        try:
            procs.end(folder, [None], mark=MARK)  # a frozen process, or that of an earlier attempt
            with Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
            ) as process:
                fault = self._follow(process)
                if fault:
                    procs.end(folder, [None], mark=MARK)
                return fault
        except (OSError, Refusal) as error:
            return f"cannot be started ({error})"

    def _follow(self, process: Popen[bytes]) -> str | None:
        """Logs the backup process's output until it is done. Returns a phrase if it dies or freezes first.

        Once the run has ended, the process's standard input is closed, which asks it for the last backup.
        """
        assert process.stdout

        def patience() -> float:
            if not self._ended.is_set():
                return life_signs.SILENT_SECONDS
            assert process.stdin
            process.stdin.close()
            return SILENT_AT_END_SECONDS

        try:
            for line in life_signs.lines(process.stdout, patience):
                if line == DONE:
                    return None
                self._folder.log(line)
        except life_signs.Frozen:
            return "is frozen"
        return "has died"
