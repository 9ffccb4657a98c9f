"""The signs that a run makes progress: its files, its output, and what its processes do."""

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
LOG_BYTES = 1 << 18  # of new output, which are read at each look
MAX_LINES = 50_000  # that are remembered
_NO_SIGNS = (protocol.LOG, protocol.STATE, protocol.STOP, protocol.STOPPING, STACKS, TENSORBOARD, "wandb")


class Signs:
    """Each method returns whether there has been progress since its last call."""

    def __init__(self, folder: Path, any_output: bool) -> None:
        """Without `any_output`, only a progress bar counts in the log."""
        self._folder = folder
        self._any_output = any_output
        self._files, self._offset = self._listing(), self._log_size()
        self._lines: set[int] = set()
        self._disk: dict[tuple[str, int], tuple[int, float]] = {}  # each process's bytes, and when

    def in_folder(self) -> bool:
        before = self._files
        self._files = self._listing()
        if before != self._files or len(self._lines) > MAX_LINES:
            self._lines.clear()  # each step may print the same
        found = self._new_output() or before != self._files
        if found:
            self._disk.clear()
        return found

    def in_processes(self, samples: Samples) -> bool:
        now = time.monotonic()
        before = self._disk
        processes = {(node, one["pid"]): one for node, found in samples.items() for one in found}
        self._disk = {key: (one["disk_bytes"], now) for key, one in processes.items()}
        return any(one["working"] for one in processes.values()) or any(
            processes[key]["disk_bytes"] - count > DISK_RATE * (now - then)
            for key, (count, then) in before.items()
            if key in processes
        )

    def _listing(self) -> dict[str, list[int]]:
        return {
            name: facts
            for name, facts in file_io.tree(self._folder).items()
            if name.partition("/")[0] not in _NO_SIGNS
            if not name.startswith(".state") and not name.endswith((".log", ".out", ".err"))
        }

    def _log_size(self) -> int:
        return file_io.last_bytes(str(self._folder / protocol.LOG), 0)[0]

    def _new_output(self) -> bool:
        size = self._log_size()
        known = len(self._lines)
        start = max(self._offset, size - LOG_BYTES)
        text = next(file_io.read(self._folder / protocol.LOG, start), b"")[: max(0, size - start)]
        lines = text.decode(errors="replace").splitlines()[start > self._offset :]  # the first may be cut
        self._offset = size
        for line in (line[:1000] for line in lines):
            sign = output_signs.of_bar(line) or (self._any_output and output_signs.of_line(line))
            if sign:
                self._lines.add(hash(sign))
        return len(self._lines) > known
