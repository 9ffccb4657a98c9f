"""Runs commands on nodes, as the user or as root."""

import codecs
import contextlib
import getpass
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict, Unpack

from clusterctl.control import console
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.host import shell
from clusterctl.node.records import RuntimeSpec

KEPT_CHARACTERS = 1 << 20  # of each node's output
_CUT = "[earlier output is left out; `exec --stream` shows it all]\n"


@dataclass(frozen=True)
class Result:
    status: int
    output: str  # stdout and stderr together

    def tail(self, lines: int = 15) -> str:
        return "\n".join(self.output.strip().splitlines()[-lines:])


class _ShellOptions(TypedDict):
    env: dict[str, str]
    seconds: float
    cwd: NotRequired[str]
    inside: NotRequired[RuntimeSpec | None]


def run(
    host: Host,
    command: str | list[str],
    show: Callable[[str], None] | None = None,
    **how: Unpack[_ShellOptions],
) -> Result:
    """Runs a command by `shell.run`. `show` gets each line as it comes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    status = 0
    output = ""
    line = ""
    cut = False
    for piece in host.remote(shell.run)(command, **how):
        last = piece[:1] == shell.STATUS
        status = int(piece[1:]) if last else status
        text = decoder.decode(b"" if last else piece[1:], final=last)
        cut = cut or len(output) + len(text) > KEPT_CHARACTERS
        output = (output + text)[-KEPT_CHARACTERS:]
        if show:
            *lines, line = (line + text).split("\n")
            if line and (last or len(line) > KEPT_CHARACTERS):
                lines = [*lines, line]
                line = ""
            for whole in lines:
                show(whole)
    return Result(status, _CUT + output if cut else output)


class _Root(Host):
    """A host whose agent runs under sudo. The password, if any, precedes the agent's code on stdin."""

    def __init__(self, host: Host, password: bytes) -> None:
        super().__init__(host.name, host.connection)
        self._password = password

    def _session(self, command: str) -> Any:
        channel = super()._session(("sudo -k -S -p '' " if self._password else "sudo -n ") + command)
        channel.sendall(self._password)
        return channel


class Sudo:
    """Asks for a password only where sudo wants one, and tries it on one node at a time."""

    def __init__(self) -> None:
        self._passwords: dict[str, bytes | None] = {}  # by node; None where the user is root already
        self._latest = b""

    @contextlib.contextmanager
    def on(self, hosts: list[Host], wanted: bool = True) -> Iterator[tuple[list[Host], Failures]]:
        """Yields the hosts as root (unchanged if that is not `wanted`), and those on which sudo refuses."""
        if not wanted:
            yield hosts, {}
            return
        new = [host for host in hosts if host.name not in self._passwords]
        refusals, failures = each(new, _refusal)
        for host in [host for host in new if host.name in refusals]:
            try:
                self._passwords[host.name] = self._password(host, refusals[host.name])
            except Error as error:
                failures[host.name] = error
        roots: list[Host] = []
        for host in [host for host in hosts if host.name not in failures]:
            password = self._passwords[host.name]
            roots.append(host if password is None else _Root(host, password))
            host.close()  # sshd may allow only one session
        try:
            yield roots, failures
        finally:
            for root in roots:
                root.close()

    def _password(self, host: Host, refusal: str | None) -> bytes | None:
        if not refusal:
            return None if refusal is None else b""
        if "password is required" not in refusal:
            raise Error(f"this needs root, but {refusal}. Ask the node's admin to do it")
        if not console.can_ask():
            raise Error("sudo wants a password; run this at a terminal")
        for attempt in range(0 if self._latest else 1, 3):
            if attempt:
                self._latest = getpass.getpass(f"Password for sudo on {host.name}: ").encode() + b"\n"
            refusal = host.remote(shell.sudo_refusal)(self._latest)
            if not refusal:
                return self._latest
        raise Error(f"sudo refused: {refusal}")


def _refusal(host: Host) -> str | None:
    return None if host.remote(shell.is_root)() else host.remote(shell.sudo_refusal)()
