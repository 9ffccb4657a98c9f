"""The first process of a lab machine: lays out its private file system, then reaps orphans."""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path

BIND, READ_ONLY, REMOUNT = 4096, 1, 32
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if libc.mount(str(source).encode(), str(target).encode(), kind.encode(), flags, options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def show(handle, target, read_only):
    """Makes the open file or folder appear at `target`, within every user's reach."""
    source, target = Path(f"/proc/self/fd/{handle}"), Path(target).resolve()
    for above in reversed(target.parents):  # such as /root, where the Python may live
        if above.exists() and not above.stat().st_mode & 0o001:
            mount("tmpfs", above, "tmpfs", options="mode=755")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir() if source.is_dir() else target.touch()
    mount(source, target, flags=BIND)
    if read_only:
        mount("", target, flags=BIND | REMOUNT | READ_ONLY)


def main(name, binds, hidden):
    socket.sethostname(name)
    # Opened before anything is covered, since a source may lie under what is about to be.
    handles = [os.open(source, os.O_PATH) for source, _, _ in binds]
    mount("sysfs", "/sys", "sysfs")
    for folder in hidden:  # first, since it may lie under one of the next
        mount("tmpfs", folder, "tmpfs", options="mode=755")
    for folder in ("/run", "/mnt"):
        mount("tmpfs", folder, "tmpfs", options="mode=755")
    mount("tmpfs", "/dev/shm", "tmpfs", options="size=4g")
    Path("/run/sshd").mkdir()
    for handle, (_, target, read_only) in zip(handles, binds, strict=True):
        show(handle, target, read_only)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    for _ in sys.stdin:  # a test has mounted something, perhaps over a folder that holds the clone
        for handle, (_, target, read_only) in zip(handles, binds, strict=True):
            if read_only and not Path(target).exists():
                show(handle, target, read_only)
        print("ready", flush=True)


if __name__ == "__main__":
    os.umask(0o022)
    main(**json.loads(sys.argv[1]))
