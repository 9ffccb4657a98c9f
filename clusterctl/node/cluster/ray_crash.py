"""Detects that one of Ray's daemons has died during startup. Ray itself would wait up to a minute for it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from .. import Refusal
from ..files import file_io

# The daemons that are written in Python, by the start of their logs' names. After an uncaught exception
# their other threads may keep them alive, so only the log shows the crash.
_LOGS = re.compile(r"(dashboard|dashboard_agent|runtime_env_agent)(\.\d+)?\.(log|err)")
_UNCAUGHT = re.compile(
    r'^  File ".*/(?:dashboard|agent|main)\.py", line \d+, in <module>\n(?: .*\n)*(.+)', re.M
)
_EXCEPTION = re.compile(r"^  File .*\n(?: .*\n)*(\S.*)", re.M)
_TIMED_OUT = re.compile(r"time[d ]*out|deadline|failed to connect", re.I)
_FATAL = re.compile(r"^\[\S+ \S+ C \d+ \d+\] *(?:.*(?=Check failed))?(.*)", re.M)  # a line of the C++ log
_NATIVE = ("gcs_server", "raylet")  # the daemons that are written in C++


class Crash(Refusal):
    """Raised when one of Ray's daemons has died during startup."""

    def __init__(self, cause: str, log: Path | None = None) -> None:
        self.timed_out = bool(_TIMED_OUT.search(cause))
        if self.timed_out:
            cause += ". The node may be overloaded, or its disk slow"
        super().__init__(cause)
        self.log = log  # the daemon's log, or None if the end of that log would add nothing to the message


class CrashWatch:
    """Watches Ray's logs and child processes for a daemon that crashes during startup.

    Create it just before Ray is started. It notes the size of each log and reads only what is added later,
    because a worker node appends to the logs of its earlier starts.
    """

    def __init__(self, live: Path) -> None:
        self._logs = live / "session_latest/logs"
        self._initial_sizes: dict[Path, int] = {}
        for path in self._files("*"):
            with contextlib.suppress(OSError):
                self._initial_sizes[path] = path.stat().st_size

    def check(self, ray: int | None) -> None:
        """Raises `Crash` if a daemon has died. `ray` is the PID of `ray start`."""
        for path in self._files("*"):
            name = _LOGS.fullmatch(path.name)
            if not name:
                continue
            error = _UNCAUGHT.search(self._new_text(path))
            if error:
                raise self._python_crash(name[1], error[1], path)

        for process, status in _exited_children(ray).items():
            if process in _NATIVE:
                raise self._native_crash(process, status)

    def _python_crash(self, process: str, error: str, log: Path) -> Crash:
        """Describes the crash of a Ray daemon written in Python.

        If a module of the dashboard failed to start, the error is taken from that module's log.
        """
        module = re.search(r"Module (\w+) failed to start", error)
        if module:  # a dashboard module has a process and logs of its own
            for path in self._files(f"dashboard_{module[1]}.*"):
                causes = _EXCEPTION.findall(self._new_text(path))
                if causes:
                    error = causes[-1]
                    log = path
        return Crash(f"its {process} died: {error}", log)

    def _native_crash(self, process: str, status: int) -> Crash:
        """Describes the crash of Ray's GCS server or raylet, from its wait status and its logs."""
        if os.WIFSIGNALED(status):
            how = f"was ended by signal {os.WTERMSIG(status)}"
        else:
            how = f"exited with status {os.WEXITSTATUS(status)}"

        for path in self._files(f"{process}*.out") + self._files(f"{process}*.err"):
            text = self._new_text(path)
            fatal = _FATAL.search(text)
            if fatal:  # the log is not attached, since it ends with only a C++ stack
                return Crash(f"its {process} {how}: {fatal[1][:500]}")
            if path.suffix == ".err" and text.strip():
                first_line = text.strip().splitlines()[0]
                return Crash(f"its {process} {how}: {first_line[:500]}", path)
        return Crash(f"its {process} {how}")

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self._logs.resolve().glob(pattern))

    def _new_text(self, path: Path) -> str:
        """Returns the text that has been appended to a log since this watch was created."""
        chunks = file_io.read(path, self._initial_sizes.get(path, 0))
        return b"".join(chunks).decode(errors="replace")


def _exited_children(parent: int | None) -> dict[str, int]:
    """Returns the wait status of each zombie child of the process `parent`, keyed by the child's name."""
    if not parent:
        return {}

    statuses = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            stat = (entry / "stat").read_text(errors="replace")  # "PID (NAME) STATE PARENT ..."
            after_pid = stat.partition("(")[2]
            name, _, after_name = after_pid.rpartition(")")
            fields = after_name.split()
            if fields[0] == "Z" and int(fields[1]) == parent:
                statuses[name] = int(fields[49])
    return statuses
