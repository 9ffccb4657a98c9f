"""Writes a run's log.txt. It counts the lines that it cannot write, as on a full disk, and marks the gap."""

import os
import threading
from pathlib import Path

from clusterctl.common.runfolder import protocol, redact


class LogWriter:
    """Appends to a run's log from any thread, hides secrets, and counts the lines that did not fit on the
    disk.
    """

    def __init__(self, path: Path, secret_names: list[str]) -> None:
        self._path = path
        self._secrets = secret_names
        self._writing = threading.Lock()
        self.lost_lines = 0
        self._reported = 0
        self._cause = ""

    def append(self, lines: bytes) -> None:
        """Appends whole lines. If earlier lines were lost, it first writes a warning with their number."""
        lines = redact.hide(lines, self._secrets)
        with self._writing:
            gap = self.lost_lines - self._reported
            if gap:
                notice = f"{protocol.WARNING}{gap} lines of output were lost here: {self._cause}\n"
                if self._write(notice.encode()):  # there is still no room
                    self.lost_lines += len(lines.splitlines())
                    return
                self._reported += gap

            lost = self._write(lines)
            self.lost_lines += len(lost.splitlines())

    def _write(self, lines: bytes) -> bytes:
        """Appends lines to the file, and returns those that did not fit. A half-written line is removed."""
        done = 0
        try:
            with self._path.open("ab", buffering=0) as file:
                try:
                    while done < len(lines):
                        done += file.write(lines[done:])
                except OSError:
                    half = done - (lines.rfind(b"\n", 0, done) + 1)
                    done -= half
                    file.truncate(file.seek(0, os.SEEK_END) - half)
                    raise
        except OSError as error:
            self._cause = error.strerror or str(error)
        return lines[done:]
