"""Notices that a process of a starting Ray has died. Ray itself would wait for it for up to a minute."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from .. import Refusal
from ..files import file_io

# The daemons that are written in Python, by the start of their logs' names. After an uncaught exception
# their other threads may keep them alive, so only the log tells.
_LOGS = re.compile(r"(dashboard|dashboard_agent|runtime_env_agent)(\.\d+)?\.(log|err)")
_UNCAUGHT = re.compile(
    r'^  File ".*/(?:dashboard|agent|main)\.py", line \d+, in <module>\n(?: .*\n)*(.+)', re.M
)
_EXCEPTION = re.compile(r"^  File .*\n(?: .*\n)*(\S.*)", re.M)
_TIMED_OUT = re.compile(r"time[d ]*out|deadline|failed to connect", re.I)
_FATAL = re.compile(r"^\[\S+ \S+ C \d+ \d+\] *(?:.*(?=Check failed))?(.*)", re.M)  # a line of the C++ log
_NATIVE = ("gcs_server", "raylet")


class Crash(Refusal):
    def __init__(self, cause: str, log: Path | None = None) -> None:
        self.timed_out = bool(_TIMED_OUT.search(cause))
        super().__init__(cause + (". The node may be overloaded, or its disk slow" if self.timed_out else ""))
        self.log = log  # None if the end of its log would add nothing


class CrashWatch:
    """Make it just before Ray is started: a worker appends to the logs of its earlier starts."""

    def __init__(self, live: Path) -> None:
        self._logs = live / "session_latest/logs"
        self._known: dict[Path, int] = {}
        for path in self._files("*"):
            with contextlib.suppress(OSError):
                self._known[path] = path.stat().st_size

    def check(self, ray: int | None) -> None:
        """Raises `Crash` if a daemon has died. `ray` is the PID of `ray start`."""
        for path in self._files("*"):
            name = _LOGS.fullmatch(path.name)
            if name and (error := _UNCAUGHT.search(self._new(path))):
                raise self._python_crash(name[1], error[1], path)
        for process, status in _exited_children(ray).items():
            if process in _NATIVE:
                raise self._native_crash(process, status)

    def _python_crash(self, process: str, error: str, log: Path) -> Crash:
        module = re.search(r"Module (\w+) failed to start", error)
        if module:  # it has a process and logs of its own
            for path in self._files(f"dashboard_{module[1]}.*"):
                causes = _EXCEPTION.findall(self._new(path))
                if causes:
                    error = causes[-1]
                    log = path
        return Crash(f"its {process} died: {error}", log)

    def _native_crash(self, process: str, status: int) -> Crash:
        how = f"exited with status {os.WEXITSTATUS(status)}"
        if os.WIFSIGNALED(status):
            how = f"was ended by signal {os.WTERMSIG(status)}"
        for path in self._files(f"{process}*.out") + self._files(f"{process}*.err"):
            text = self._new(path)
            fatal = _FATAL.search(text)
            if fatal:  # a C++ stack follows
                return Crash(f"its {process} {how}: {fatal[1][:500]}")
            if path.suffix == ".err" and text.strip():
                return Crash(f"its {process} {how}: {text.strip().splitlines()[0][:500]}", path)
        return Crash(f"its {process} {how}")

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self._logs.resolve().glob(pattern))

    def _new(self, path: Path) -> str:
        return b"".join(file_io.read(path, self._known.get(path, 0))).decode(errors="replace")


def _exited_children(parent: int | None) -> dict[str, int]:
    """Returns the wait status of each child that `parent` has not waited for yet, by its name."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*") if parent else []:
        with contextlib.suppress(OSError, IndexError):
            name, _, rest = (entry / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
            fields = rest.split()
            if fields[0] == "Z" and int(fields[1]) == parent:
                found[name] = int(fields[49])
    return found
