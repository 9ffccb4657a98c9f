"""Looks for signs that a run makes progress: in its files, in its output, and in its processes."""

import time
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import STACKS
from clusterctl.node.files import file_io
from clusterctl.node.jobs.stacks import ProcessSample
from clusterctl.runner.record.trackers import TENSORBOARD
from clusterctl.runner.stalls import output_signs

Samples = dict[str, list[ProcessSample]]  # by the node's name

DISK_RATE = 64 << 10  # bytes a second by one process: a slow download is above it, and a log is below
LOG_BYTES = 1 << 18  # the most new output that is read at each poll
MAX_LINES = 50_000  # how many different lines are remembered
_NO_SIGNS = (protocol.LOG, protocol.STATE, protocol.STOP, protocol.STOPPING, STACKS, TENSORBOARD, "wandb")


class Signs:
    """Watches one run for progress. Each public method says whether there was any since its last call."""

    def __init__(self, folder: Path, any_output: bool) -> None:
        """Starts watching the run folder.

        With `any_output`, any new line of the log is progress. Without it, only a progress bar is.
        """
        self._folder = folder
        self._any_output = any_output
        self._files = self._listing()
        self._offset = self._log_size()
        self._lines: set[int] = set()
        self._disk: dict[tuple[str, int], tuple[int, float]] = {}  # each process's bytes, and when

    def in_folder(self) -> bool:
        """Returns whether a file in the run folder has changed, or the log shows new work."""
        before = self._files
        self._files = self._listing()
        if before != self._files or len(self._lines) > MAX_LINES:
            self._lines.clear()  # each step may print the same
        found = self._new_output() or before != self._files
        if found:
            self._disk.clear()
        return found

    def in_processes(self, samples: Samples) -> bool:
        """Returns whether any sampled process is computing, or is moving data at more than DISK_RATE."""
        now = time.monotonic()
        before = self._disk
        processes = {(node, process["pid"]): process for node, found in samples.items() for process in found}
        self._disk = {key: (process["disk_bytes"], now) for key, process in processes.items()}

        if any(process["working"] for process in processes.values()):
            return True
        for key, (bytes_then, then) in before.items():
            if key in processes and processes[key]["disk_bytes"] - bytes_then > DISK_RATE * (now - then):
                return True
        return False

    def _listing(self) -> dict[str, list[int]]:
        """Returns the size and time of each file whose change means progress. Logs and state do not count."""
        return {
            name: facts
            for name, facts in file_io.tree(self._folder).items()
            if name.partition("/")[0] not in _NO_SIGNS
            if not name.startswith(".state") and not name.endswith((".log", ".out", ".err"))
        }

    def _log_size(self) -> int:
        return file_io.last_bytes(str(self._folder / protocol.LOG), 0)[0]

    def _new_output(self) -> bool:
        """Reads the new part of the log, and returns whether it has a line that was not seen before."""
        size = self._log_size()
        known = len(self._lines)
        start = max(self._offset, size - LOG_BYTES)
        text = next(file_io.read(self._folder / protocol.LOG, start), b"")[: max(0, size - start)]
        lines = text.decode(errors="replace").splitlines()
        if start > self._offset:  # output was skipped, so the first line may be cut
            lines = lines[1:]
        self._offset = size

        for whole_line in lines:
            line = whole_line[:1000]
            sign = output_signs.of_bar(line)
            if not sign and self._any_output:
                sign = output_signs.of_line(line)
            if sign:
                self._lines.add(hash(sign))
        return len(self._lines) > known
