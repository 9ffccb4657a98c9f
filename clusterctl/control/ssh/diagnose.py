"""Turns ssh's error output into a cause and a fix."""

import re
from enum import Enum

from clusterctl.errors import ErrorWithFix
from clusterctl.node.loader import TOO_OLD


class Why(Enum):
    """The kind of an SSH failure, which decides whether to retry, to prompt the user or to stop."""

    CHANGED_KEY = "changed key"
    NEEDS_PERSON = "needs a person"  # ssh may get in if it can ask at the terminal
    JUMP_NEEDS_PERSON = "the jump host needs a person"
    NO_PYTHON = "no Python"
    TURNED_AWAY = "turned away"  # as by an sshd that is busy
    OTHER = "other"


class Unreachable(ErrorWithFix):
    """The error for a host that cannot be logged in to, or whose SSH session has ended."""

    SEPARATOR = ". "

    def __init__(self, problem: str, fix: str = "", *, why: Why = Why.OTHER) -> None:
        super().__init__(problem, fix)
        self.why = why


_CHANGED = r"Host key for .* has changed.*|.*host key .*(revoked|does not match).*"
_CHANGED += r"|.*HOST IDENTIFICATION HAS CHANGED.*"
_UNKNOWN_KEY = r"Host key verification failed"
_DENIED = r".*(Permission denied \(.*\)|Too many authentication failures)"
_UNKNOWN_NAME = r".*Could not resolve hostname.*"
_NO_ROUTE = r".*(connect to host|connect failed|timed out|administratively prohibited).*"
_CLOSED = r"(kex|ssh)_exchange_identification.*|Connection closed by UNKNOWN port.*"
_NO_COMMAND = r"not found|unknown command|no such file|permission denied|is a directory"
_OLD_PYTHON = rf"Python \S+ {re.escape(TOO_OLD)}"

# The problem and the fix for each pattern of ssh's output. The first pattern that matches counts.
_ADVICE = {
    _CHANGED: (
        "its host key has changed, so nothing was sent to it",
        "If its admin confirms the new key, remove the old one with `ssh-keygen -R HOST`",
    ),
    _UNKNOWN_KEY: (
        "its host key is not known",
        "Run this at a terminal to see and accept it, or add it to ~/.ssh/known_hosts",
    ),
    _DENIED: (
        "it refused the login",
        "Check `user` and `key` in the inventory, or load the key with `ssh-add`; "
        "passwords and codes are asked for only at a terminal",
    ),
    _UNKNOWN_NAME: ("its host name cannot be resolved on this machine", "Check `host` in the inventory"),
    _NO_ROUTE: ("it cannot be reached", "Check that it is on, and that `ssh {host}` works"),
    _CLOSED: (
        "sshd closed the connection before the login, as it may for a while after failed logins",
        "Check that `ssh {host}` works",
    ),
}
_WHY = {
    _CHANGED: Why.CHANGED_KEY,
    _UNKNOWN_KEY: Why.NEEDS_PERSON,
    _DENIED: Why.NEEDS_PERSON,
    _CLOSED: Why.TURNED_AWAY,
}


def jump_refusal(host: str, stderr: str) -> Unreachable | None:
    """Returns an error if ssh's output shows that the jump host refused the login, and otherwise None.

    After such a refusal, the host behind the jump host was never contacted.
    """
    error = explain(host, stderr)
    if error.why not in (Why.NEEDS_PERSON, Why.CHANGED_KEY) or not re.search(_CLOSED, stderr):
        return None
    why = Why.JUMP_NEEDS_PERSON if error.why is Why.NEEDS_PERSON else error.why
    return Unreachable(f"at its jump host, {error.problem}", error.fix, why=why)


def explain(host: str, stderr: str, python: str = "python3") -> Unreachable:
    """Turns the error output of a failed SSH session into an error with a cause and a fix."""
    stderr = stderr.replace("\r", "")
    for pattern, (problem, fix) in _ADVICE.items():
        matches = list(re.finditer(pattern, stderr))
        if matches:
            why = _WHY.get(pattern, Why.OTHER)
            quoted = matches[-1][0].strip("@ .")
            return Unreachable(problem, f"{fix.format(host=host)} [{quoted}]", why=why)

    lines = stderr.strip().splitlines()
    for line in reversed(lines):
        missing = python.removeprefix("~") in line and re.search(_NO_COMMAND, line, re.IGNORECASE)
        if missing or re.search(_OLD_PYTHON, line):
            if python == "python3":
                problem = "it has no Python 3.8 or later on the PATH of an SSH command"
                fix = "Install one, or name it as [ssh] python"
            else:
                problem = f"{python} is not a Python 3.8 or later there"
                fix = "Correct the node's ssh_python, or [ssh] python"
            return Unreachable(problem, f"{fix} [{line.strip()}]", why=Why.NO_PYTHON)

    last = " / ".join(lines[-3:]) or "no reason given"
    return Unreachable("the connection ended", f"Check that `ssh {host} {python} -V` works [{last}]")
