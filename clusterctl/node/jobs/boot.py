"""A job's first command: runs its arguments with the Python that Ray runs on.

On a cluster that was started by hand, that need not be the `python3` on the PATH, which runs this file
and may be as old as 3.6.
"""

import os
import shlex
import sys
from pathlib import Path


def raylet() -> int:
    """Returns the PID of the raylet from which this process descends, or 0 if there is none."""
    pid = os.getppid()
    try:
        while not _words(pid)[0].endswith("/raylet"):
            pid = int(Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[1])
    except OSError:
        return 0
    return pid


def raylet_flag(name: str) -> str:
    """Returns the value of one of that raylet's options, or "" if it has no such option."""
    flag = f"--{name}="
    try:
        return next((word[len(flag) :] for word in _words(raylet()) if word.startswith(flag)), "")
    except OSError:
        return ""


def _words(pid: int) -> "list[str]":  # quoted for Pythons before 3.9
    return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")


if __name__ == "__main__":
    python = [*shlex.split(raylet_flag("python_worker_command")), sys.executable][0]
    os.environ["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', os.defpath)}"
    os.execv(python, [python, *sys.argv[1:]])
