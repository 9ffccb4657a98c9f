"""A job's first command: runs its arguments with the Python that Ray runs on.

On a cluster that was started by hand, that need not be the `python` on the PATH.
"""

import os
import shlex
import sys
from pathlib import Path


def raylet_flag(name: str) -> str:
    """An option of the raylet from which this process descends."""
    flag, pid = f"--{name}=", os.getppid()
    try:
        while True:
            for word in Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0"):
                if word.startswith(flag) and Path(f"/proc/{pid}/exe").resolve().name == "raylet":
                    return word[len(flag) :]
            pid = int(Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[1])
    except OSError:
        return ""


if __name__ == "__main__":
    python = [*shlex.split(raylet_flag("python_worker_command")), sys.executable][0]
    os.environ["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', os.defpath)}"
    os.execv(python, [python, *sys.argv[1:]])
