"""Starts and ends the process that keeps a run's second copies. See copier.py."""

import json
import sys
import threading
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from clusterctl.runfolder import protocol
from clusterctl.runfolder.spec import RunSpec
from clusterctl.runner.folder import RunFolder

END_SECONDS = 15  # for the last copy. One that takes longer goes on after the run, which frees its GPUs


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
        folder = self._folder
        try:
            while not self._ended.wait(0.5) and not saved(folder.path / protocol.CHECKPOINTS):
                pass
            if not saved(folder.path / protocol.CHECKPOINTS):
                return
            command = [sys.executable, "-m", "clusterctl.runner.copier", str(folder.path)]
            command.append(json.dumps(self._spec["copies"]))
            with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True) as copier:
                assert copier.stdin
                reader = threading.Thread(target=folder.keep_output, args=(copier.stdout,), daemon=True)
                reader.start()
                copier.wait()  # it has detached itself
                self._ended.wait()
                copier.stdin.close()
                reader.join()
        except OSError as error:
            folder.log(f"{protocol.WARNING}the run has no second copy: {error}")
