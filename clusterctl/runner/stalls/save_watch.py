"""Shows `stop` that a trainer is still on its way to a checkpoint, so that the time-out does not kill it.

Each sign of progress raises a count in the file `protocol.STOPPING`, which control/runs/stopping.py reads.
"""

import contextlib
import itertools
import threading
import time
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.files import file_io
from clusterctl.runner.stalls import watchdog
from clusterctl.runner.stalls.progress import Signs

LOOK_SECONDS = 0.5
PROBE_AFTER = 5  # seconds without a sign in the run folder, after which the processes are sampled


class SaveWatch:
    """After a request to stop, counts the trainer's signs of progress in a file that `stop` reads.

    It writes nothing for OpenRLHF or verl before their first step, since they have no work to lose yet.
    """

    def __init__(self, spec: RunSpec, folder: Path) -> None:
        self._submission = spec["submission"]
        self._folder = folder
        self._ended = threading.Event()
        self._writing = threading.Lock()
        if spec["resumes"]:
            self._results_at_start = None if spec["job"].get("engine") == "builtin" else self._results()
            threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """Stops watching, and deletes the file with the count."""
        with self._writing, contextlib.suppress(OSError):
            self._ended.set()
            (self._folder / protocol.STOPPING).unlink()

    def _watch(self) -> None:
        """Waits for a request to stop, and then raises the count in the file at each sign of progress."""
        while not self._has_work_to_save():
            if self._ended.wait(LOOK_SECONDS):
                return

        signs = Signs(self._folder, any_output=False)
        for count in itertools.count(1):
            with self._writing, contextlib.suppress(OSError):  # on a full disk there is no save to wait for
                if not self._ended.is_set():
                    (self._folder / protocol.STOPPING).write_text(str(count))
            if not self._await_sign(signs):
                return

    def _has_work_to_save(self) -> bool:
        """Returns whether the run has been asked to stop, and has results that a kill would lose."""
        return (self._folder / protocol.STOP).exists() and self._results() != self._results_at_start

    def _await_sign(self, signs: Signs) -> bool:
        """Waits for the next sign of progress and returns True, or returns False if the engine ends first."""
        due = time.monotonic() + PROBE_AFTER
        while not self._ended.wait(LOOK_SECONDS):
            with contextlib.suppress(OSError):
                found = signs.in_folder()
                if not found and time.monotonic() >= due:
                    samples, _ = watchdog.probe(self._submission)
                    found = signs.in_processes(samples)
                    due = time.monotonic() + PROBE_AFTER
                if found:
                    return True
        return False

    def _results(self) -> tuple[int, set[str]]:
        """Returns the size of the metrics, and the names of the checkpoints' files."""
        metrics = file_io.last_bytes(str(self._folder / protocol.METRICS), 0)[0]
        return metrics, set(file_io.tree(self._folder / protocol.CHECKPOINTS))
