"""Leases on this host's GPUs, which every account honours, and claims on them by jobs that wait.

Both are names in Linux's abstract socket namespace. Any user can bind one, only one socket can have it, all
can list it, and the kernel frees it when its last process ends. These names are fixed for all releases:

    clusterctl/card/KEY                               the lease itself
    clusterctl/lease/KEY/USER/CLUSTER                 who holds it
    clusterctl/claim/KEY/USER/CLUSTER/QUEUED/EXPIRES  a job that waits for it, and since when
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

CLAIM_SECONDS = 30  # a claim that is not renewed lapses, so that a frozen cluster holds up no other


class Holder(NamedTuple):
    user: str
    cluster: str

    def __str__(self) -> str:
        return f"{self.user}'s cluster {self.cluster}"


class CardClaim(NamedTuple):
    queued: int  # milliseconds, by the clock of the claimant's head
    holder: Holder


UNNAMED = Holder("someone", "unknown")


def holder_for(cluster: str) -> Holder:
    """Returns this account's cluster, as its sockets name it. A socket's name has at most 107 bytes."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return Holder(_word(user, 20), _word(cluster, 28))


def key(card: str) -> str:
    """`card` is a GPU's UUID, or its index on a host whose driver lists none."""
    return hashlib.sha256(card.encode()).hexdigest()[:10]


def take(card: str, holder: Holder) -> list[socket.socket] | None:
    """Returns the sockets that hold the lease until they are closed, or None if someone has it."""
    lease = bind("card", key(card))
    return [lease, *filter(None, [bind("lease", key(card), *holder)])] if lease else None


def claim(card: str, wish: CardClaim) -> socket.socket | None:
    return bind("claim", key(card), *wish.holder, wish.queued, int(time.monotonic()) + CLAIM_SECONDS)


def survey() -> tuple[dict[str, Holder], dict[str, list[CardClaim]]]:
    """Returns the holder of each lease, and the claims that have not lapsed, by `key`."""
    table = Path("/proc/net/unix").read_text(errors="replace")

    def named(pattern: str) -> list[tuple[str, ...]]:
        return [found.groups() for found in re.finditer(f" @clusterctl/{pattern}$", table, re.M | re.A)]

    who = r"(\w+)/([\w.-]+)/([\w.-]+)"
    names = {card: Holder(user, cluster) for card, user, cluster in named(f"lease/{who}")}
    claims: dict[str, list[CardClaim]] = {}
    for card, user, cluster, queued, expires in named(rf"claim/{who}/(\d+)/(\d+)"):
        if int(expires) > time.monotonic():
            claims.setdefault(card, []).append(CardClaim(int(queued), Holder(user, cluster)))
    return {card: names.get(card, UNNAMED) for (card,) in named(r"card/(\w+)")}, claims


def _word(text: str, longest: int) -> str:
    """Returns the text as part of a name. Of a long one, the start and a digest are kept."""
    word = re.sub(r"[^\w.-]", "_", text, flags=re.A)
    return word if len(word) <= longest else f"{word[: longest - 7]}..{key(text)[:5]}"


def address(*parts: object) -> str:
    return "/".join(map(str, ["\0clusterctl", *parts]))


def bind(*parts: object) -> socket.socket | None:
    """Returns the socket that has this name, or None if another has it."""
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(address(*parts))
    except OSError as error:
        held.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return held
