"""Turns what ssh said into a cause and a fix."""

import re
from enum import Enum

from clusterctl.errors import Error


class Why(Enum):
    CHANGED_KEY = "changed key"
    NEEDS_PERSON = "needs a person"  # ssh may get in if it can ask at the terminal
    TURNED_AWAY = "turned away"  # as by an sshd that is busy
    OTHER = "other"


class Unreachable(Error):
    def __init__(self, message: str, why: Why = Why.OTHER) -> None:
        super().__init__(message)
        self.why = why


# What ssh says, what it means, and what to do. The first match counts.
_CAUSES = [
    (
        r"Host key for .* has changed.*|.*host key .*(revoked|does not match).*|.*HOST IDENTIFICATION HAS "
        r"CHANGED.*",
        Why.CHANGED_KEY,
        "its host key has changed, so nothing was sent to it. If its admin confirms the new key, "
        "remove the old one with `ssh-keygen -R HOST`",
    ),
    (
        r"Host key verification failed",
        Why.NEEDS_PERSON,
        "its host key is not known. Run this at a terminal to see and accept it, "
        "or add it to ~/.ssh/known_hosts",
    ),
    (
        r".*(Permission denied \(.*\)|Too many authentication failures)",
        Why.NEEDS_PERSON,
        "it refused the login. Check `user` and `key` in the inventory, or load the key with `ssh-add`; "
        "passwords and codes are asked for only at a terminal",
    ),
    (
        r".*Could not resolve hostname.*",
        Why.OTHER,
        "its name is not known here. Check `host` in the inventory",
    ),
    (
        r".*(connect to host|connect failed|timed out|administratively prohibited).*",
        Why.OTHER,
        "it cannot be reached. Check that it is on, and that `ssh {host}` works",
    ),
    (
        r"kex_exchange_identification.*",
        Why.TURNED_AWAY,
        "sshd closed the connection before the login. Check that `ssh {host}` works",
    ),
    (
        r".*python3.*(not found|[Uu]nknown command|No such file).*|.*(not found|[Uu]nknown "
        r"command).*python3.*",
        Why.OTHER,
        "it has no python3 on the PATH of an SSH command. Install Python 3.8 or later there",
    ),
]


def explain(host: str, said: str) -> Unreachable:
    said = said.replace("\r", "")
    for pattern, why, advice in _CAUSES:
        if matches := list(re.finditer(pattern, said)):
            return Unreachable(f"{advice.format(host=host)} [{matches[-1][0].strip('@ .')}]", why)
    last = " / ".join(said.strip().splitlines()[-3:]) or "no reason given"
    return Unreachable(f"the connection ended. Check that `ssh {host} python3 -V` works [{last}]")
