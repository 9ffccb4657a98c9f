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
            status = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            fields = status.rpartition(")")[2].split()
            pid = int(fields[1])  # the parent
    except OSError:
        return 0
    return pid


def raylet_flag(name: str) -> str:
    """Returns the value of the option --`name` of the raylet above this process, or "" if there is none."""
    flag = f"--{name}="
    try:
        words = _words(raylet())
    except OSError:
        return ""

    for word in words:
        if word.startswith(flag):
            return word[len(flag) :]
    return ""


def _words(pid: int) -> "list[str]":  # quoted for Pythons before 3.9
    """Returns the command line of a process, as a list of arguments."""
    return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")


if __name__ == "__main__":
    worker_command = shlex.split(raylet_flag("python_worker_command"))
    python = worker_command[0] if worker_command else sys.executable
    os.environ["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', os.defpath)}"
    os.execv(python, [python, *sys.argv[1:]])
