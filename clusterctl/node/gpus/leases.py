"""Leases on this host's GPUs, which every account honours, and claims on the GPUs by jobs that wait.

A lease or a claim is a name in Linux's abstract socket namespace. Any user can bind such a name, only one
socket can have it, every user can list it, and the kernel frees it when the last process that holds it ends.
These names are protocol between all releases and accounts, and must not change:

    clusterctl/card/KEY                               the lease itself
    clusterctl/lease/KEY/USER/CLUSTER                 who holds the lease
    clusterctl/claim/KEY/USER/CLUSTER/QUEUED/EXPIRES  a job that waits for the GPU, and since when
"""

from __future__ import annotations

import errno
import getpass
import hashlib
import os
import re
import socket
import time
from pathlib import Path
from typing import NamedTuple

CLAIM_SECONDS = 30  # a claim that is not renewed expires, so that a frozen cluster does not block others


class Holder(NamedTuple):
    """The account and the cluster that hold a GPU's lease or have claimed the GPU."""

    user: str
    cluster: str

    def __str__(self) -> str:
        return f"{self.user}'s cluster {self.cluster}"


class GpuClaim(NamedTuple):
    """A waiting job's request for a GPU. Of several clusters' claims, the one that was queued first wins."""

    queued: int  # milliseconds, by the clock of the claimant's head
    holder: Holder


UNNAMED = Holder("someone", "unknown")


def holder_for(cluster: str) -> Holder:
    """Returns this account and `cluster` as socket names spell them. A name has at most 107 bytes."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return Holder(_word(user, 20), _word(cluster, 28))


def key(gpu: str) -> str:
    """Returns the short hash that stands for a GPU in socket names.

    `gpu` is the GPU's UUID, or its index on a host whose driver lists no GPU.
    """
    return hashlib.sha256(gpu.encode()).hexdigest()[:10]


def take(gpu: str, holder: Holder) -> list[socket.socket] | None:
    """Leases a GPU. Returns the sockets that hold the lease until closed, or None if it is already leased."""
    lease = bind("card", key(gpu))
    if not lease:
        return None
    label = bind("lease", key(gpu), *holder)
    return [lease, label] if label else [lease]


def claim(gpu: str, gpu_claim: GpuClaim) -> socket.socket | None:
    """Announces for CLAIM_SECONDS that a job waits for a GPU.

    Returns the socket that holds the claim, or None if the same claim was already made in this second.
    """
    expires = int(time.monotonic()) + CLAIM_SECONDS
    return bind("claim", key(gpu), *gpu_claim.holder, gpu_claim.queued, expires)


def holders_and_claims() -> tuple[dict[str, Holder], dict[str, list[GpuClaim]]]:
    """Returns the holder of each leased GPU on this host, and the unexpired claims, by the GPU's `key`."""
    table = Path("/proc/net/unix").read_text(errors="replace")

    def named(pattern: str) -> list[tuple[str, ...]]:
        return [found.groups() for found in re.finditer(f" @clusterctl/{pattern}$", table, re.M | re.A)]

    key_user_cluster = r"(\w+)/([\w.-]+)/([\w.-]+)"
    labels = {gpu_key: Holder(user, cluster) for gpu_key, user, cluster in named(f"lease/{key_user_cluster}")}
    holders = {gpu_key: labels.get(gpu_key, UNNAMED) for (gpu_key,) in named(r"card/(\w+)")}

    claims: dict[str, list[GpuClaim]] = {}
    for gpu_key, user, cluster, queued, expires in named(rf"claim/{key_user_cluster}/(\d+)/(\d+)"):
        if int(expires) > time.monotonic():
            claims.setdefault(gpu_key, []).append(GpuClaim(int(queued), Holder(user, cluster)))
    return holders, claims


def _word(text: str, longest: int) -> str:
    """Makes a text safe for use in a socket name. A text that is too long is cut, and ends with its hash."""
    word = re.sub(r"[^\w.-]", "_", text, flags=re.A)
    return word if len(word) <= longest else f"{word[: longest - 7]}..{key(text)[:5]}"


def address(*parts: object) -> str:
    """Returns the abstract socket address `clusterctl/PART/PART/...`."""
    return "/".join(map(str, ["\0clusterctl", *parts]))


def bind(*parts: object) -> socket.socket | None:
    """Binds a new socket to the abstract name made of `parts`.

    Returns None if another socket has that name.
    """
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(address(*parts))
    except OSError as error:
        held.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return held
