"""Starts, replaces and ends the process that keeps a run's second copies. See copier.py."""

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

MARK = "CLUSTERCTL_COPIER_OF"  # in a copier's environment: its run folder
DONE = "done"  # a copier's last line
END_SECONDS = 15  # for the last copy. One that takes longer goes on after the run, which frees its GPUs
SILENT_AT_END_SECONDS = 5  # after which a copier counts as frozen, while the run waits to end
LONGEST_PAUSE = 30  # between two copiers
LAST_TRIES = 3  # copiers, once the run has ended


def saved(folder: Path) -> dict[int, Path]:
    """Returns the built-in trainer's whole checkpoints in `folder`, by step."""
    return {int(path.name[5:]): path for path in folder.glob("step-*") if path.name[5:].isdecimal()}


class Copies:
    """The copier is started by the first checkpoint, so a run with none pays nothing."""

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._spec = spec
        self._folder = folder
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        if "copies" in self._spec:
            self._thread.start()

    def finish(self) -> None:
        """Have the last checkpoint and the final records copied."""
        if not self._thread.is_alive():
            return
        self._ended.set()
        self._thread.join(END_SECONDS)
        if self._thread.is_alive():
            self._folder.log(f"{protocol.NOTE}the last copy to another node goes on in the background")

    def _keep(self) -> None:
        checkpoints = self._folder.path / protocol.CHECKPOINTS
        while not self._ended.wait(0.5) and not saved(checkpoints):
            pass
        pause = 1
        tries = LAST_TRIES
        while saved(checkpoints) and (fault := self._run_copier()):
            tries -= self._ended.is_set()
            sequel = "starting another" if tries else "the last checkpoint may have no second copy"
            self._folder.log(f"{protocol.WARNING}the run's copier {fault}; {sequel}")
            if not tries:
                return
            self._ended.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _run_copier(self) -> str | None:
        """Returns None once the copier has made its last copy, or else what became of it."""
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
            procs.end(folder, [None], mark=MARK)  # a frozen one, or that of an earlier attempt
            with Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
            ) as one:
                fault = self._follow(one)
                if fault:
                    procs.end(folder, [None], mark=MARK)
                return fault
        except (OSError, Refusal) as error:
            return f"cannot be started ({error})"

    def _follow(self, copier: Popen[bytes]) -> str | None:
        assert copier.stdout

        def patience() -> float:
            if not self._ended.is_set():
                return life_signs.SILENT_SECONDS
            assert copier.stdin
            copier.stdin.close()
            return SILENT_AT_END_SECONDS

        try:
            for line in life_signs.lines(copier.stdout, patience):
                if line == DONE:
                    return None
                self._folder.log(line)
        except life_signs.Frozen:
            return "is frozen"
        return "has died"
