"""Where a cluster keeps its things on a node."""

from __future__ import annotations

import hashlib
import os
import stat
from pathlib import Path

from . import Refusal

HOME = "~/.clusterctl"


def private(folder: Path) -> Path:
    """Make `folder` for this user alone. In /tmp, anyone could have made it first."""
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
    """On the node's own disk, and short: Ray's socket paths leave 36 bytes for it."""
    return user_tmp() / hashlib.sha256(cluster.encode()).hexdigest()[:8]


def cluster_dir(cluster: str) -> Path:
    """Outlives a reboot, and may be the same folder on every node."""
    return Path(HOME).expanduser() / cluster


def node_dir(cluster: str, node: str) -> Path:
    return cluster_dir(cluster) / "nodes" / node


def prepare(cluster: str, node: str) -> None:
    private(user_tmp())
    private(live_dir(cluster))
    private(Path(HOME).expanduser().resolve())
    node_dir(cluster, node).mkdir(parents=True, exist_ok=True)
