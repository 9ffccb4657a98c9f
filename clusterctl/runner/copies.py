"""Starts, replaces and ends the process that keeps a run's second copies. See copier.py."""

import json
import os
import select
import sys
import threading
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from clusterctl.node import Refusal, procs
from clusterctl.runfolder import protocol
from clusterctl.runfolder.spec import RunSpec
from clusterctl.runner.folder import RunFolder

MARK = "CLUSTERCTL_COPIER_OF"  # in a copier's environment: its run folder
DONE = "done"  # a copier's last line
END_SECONDS = 15  # for the last copy. One that takes longer goes on after the run, which frees its GPUs
START_SECONDS = 60  # for a copier's first sign of life
SILENT_SECONDS = 15  # without another, after which it counts as frozen
SILENT_AT_END_SECONDS = 5  # the same while the run waits to end
LONGEST_PAUSE = 30  # between two copiers
LAST_TRIES = 3  # copiers, once the run has ended
LOOK_SECONDS = 0.1


def saved(folder: Path) -> dict[int, Path]:
    """Returns the built-in trainer's whole checkpoints in `folder`, by step."""
    return {int(path.name[5:]): path for path in folder.glob("step-*") if path.name[5:].isdecimal()}


class Copies:
    """The copier is started by the first checkpoint, so a run with none pays nothing."""

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._spec, self._folder, self._ended = spec, folder, threading.Event()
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
        pause, tries = 1, LAST_TRIES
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
        command = [sys.executable, "-m", "clusterctl.runner.copier", folder, json.dumps(self._spec["copies"])]
        env = os.environ | {MARK: folder}
        try:
            procs.end(folder, [None], mark=MARK)  # a frozen one, or that of an earlier attempt
            with Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
            ) as one:
                if fault := self._follow(one):
                    procs.end(folder, [None], mark=MARK)
                return fault
        except (OSError, Refusal) as error:
            return f"cannot be started ({error})"

    def _follow(self, copier: Popen[bytes]) -> str | None:
        assert copier.stdin and copier.stdout
        patience, silence, rest = START_SECONDS, 0.0, b""
        while True:
            if self._ended.is_set():
                copier.stdin.close()
            if not select.select([copier.stdout], [], [], LOOK_SECONDS)[0]:
                silence += LOOK_SECONDS  # not by the clock, which also runs while the runner is frozen
                hurried = self._ended.is_set() and patience == SILENT_SECONDS
                if silence > (SILENT_AT_END_SECONDS if hurried else patience):
                    return "is frozen"
                continue
            if not (piece := os.read(copier.stdout.fileno(), 1 << 16)):
                return "has died"
            *lines, rest = (rest + piece).split(b"\n")
            patience, silence = SILENT_SECONDS, 0.0
            for line in (line.decode(errors="replace") for line in lines if line):
                if line == DONE:
                    return None
                self._folder.log(line)
