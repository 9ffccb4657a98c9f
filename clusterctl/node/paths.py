"""The folders and file locks of a cluster on a node."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import stat
import time
from pathlib import Path

from . import Refusal

HOME = "~/.clusterctl"
TMPDIR_BYTES = 64  # Ray, torch and vLLM add up to 40 for a socket, whose path may have 107


def private(folder: Path) -> Path:
    """Creates `folder` with access for this user only, and returns it.

    Raises Refusal if the path is not a folder that this user owns: in /tmp, another user could have created
    it.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise Refusal(f"{folder} is not a folder that this user owns; have its owner remove it")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def user_tmp() -> Path:
    """Returns this user's clusterctl folder in /tmp."""
    return Path(f"/tmp/clusterctl-{os.getuid()}")


def live_dir(cluster: str) -> Path:
    """Returns the folder in /tmp that holds a running cluster's state and sockets on this node.

    The name is a short hash, because Ray's socket paths leave only 36 bytes for the folder's path.
    """
    return user_tmp() / hashlib.sha256(cluster.encode()).hexdigest()[:8]


def cluster_dir(cluster: str) -> Path:
    """Returns the cluster's folder in the user's home, which survives a reboot. All nodes may share it."""
    return Path(HOME).expanduser() / cluster


def node_dir(cluster: str, node: str) -> Path:
    """Returns one node's subfolder of the cluster's folder, for its settings, code and supervisor log."""
    return cluster_dir(cluster) / "nodes" / node


def prepare(cluster: str, node: str) -> None:
    """Creates the folders that the cluster needs on this node, with access for this user only."""
    private(user_tmp())
    private(live_dir(cluster))
    private(Path(HOME).expanduser().resolve())
    node_dir(cluster, node).mkdir(parents=True, exist_ok=True)


def short_tmpdir(cluster: str, folder: str) -> str:
    """Returns a path to `folder` that is short enough for Unix sockets to be created in it.

    A long path is replaced by a symbolic link to it, so files still go to the same disk.
    """
    if len(os.fsencode(folder)) <= TMPDIR_BYTES:
        return folder

    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()
    link = live_dir(cluster) / f"tmp-{digest[:8]}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    return str(link)


def keep_fresh(folder: Path) -> None:
    """Updates the access time of everything in `folder`, so that cleaners of /tmp do not delete it."""
    now = time.time_ns()
    for parent, folders, names in os.walk(folder):
        for name in [".", *folders, *names]:
            path = Path(parent, name)
            with contextlib.suppress(OSError):
                status = path.lstat()
                idle_ns = now - max(status.st_atime_ns, status.st_mtime_ns)
                if idle_ns > 3600e9:  # never touch a file that is being written
                    os.utime(path, ns=(now, status.st_mtime_ns), follow_symlinks=False)


def await_lock(handle: int, seconds: float, busy: str, shared: bool = False) -> None:
    """Locks an open file, waiting up to `seconds`. Raises Refusal with the message `busy` on a timeout."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(handle, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Refusal(busy) from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return None  # Lustre is often mounted without locks
