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
    """Creates `folder` for this user alone. In /tmp, another user could have created it first."""
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise Refusal(f"{folder} is not a folder of this user's; have its owner remove it")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def user_tmp() -> Path:
    return Path(f"/tmp/clusterctl-{os.getuid()}")


def live_dir(cluster: str) -> Path:
    """Returns a folder on the node's own disk. Ray's socket paths leave only 36 bytes for its path."""
    return user_tmp() / hashlib.sha256(cluster.encode()).hexdigest()[:8]


def cluster_dir(cluster: str) -> Path:
    """Returns a folder that outlives a reboot. All nodes may share it."""
    return Path(HOME).expanduser() / cluster


def node_dir(cluster: str, node: str) -> Path:
    return cluster_dir(cluster) / "nodes" / node


def prepare(cluster: str, node: str) -> None:
    private(user_tmp())
    private(live_dir(cluster))
    private(Path(HOME).expanduser().resolve())
    node_dir(cluster, node).mkdir(parents=True, exist_ok=True)


def short_tmpdir(cluster: str, folder: str) -> str:
    """Returns a name for `folder` that leaves room for sockets in it. Files still go to the same disk."""
    if len(os.fsencode(folder)) <= TMPDIR_BYTES:
        return folder
    link = live_dir(cluster) / f"tmp-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    return str(link)


def keep_fresh(folder: Path) -> None:
    """Marks all in `folder` as just read, since cleaners of /tmp remove what has not been used for days."""
    now = time.time_ns()
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in [".", *folders, *names]):
            with contextlib.suppress(OSError):
                found = path.lstat()
                if (
                    now - max(found.st_atime_ns, found.st_mtime_ns) > 3600e9
                ):  # never one that is being written
                    os.utime(path, ns=(now, found.st_mtime_ns), follow_symlinks=False)


def await_lock(handle: int, seconds: float, busy: str, shared: bool = False) -> None:
    """Locks an open file. Refuses with the message `busy` if another process holds it for `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Refusal(busy) from None
            time.sleep(0.05)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return None  # Lustre is often mounted without locks
