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
    """The exit status and the output of a command that ran on a node."""

    status: int
    output: str  # stdout and stderr together

    def tail(self, lines: int = 15) -> str:
        return "\n".join(self.output.strip().splitlines()[-lines:])


class _ShellOptions(TypedDict):
    """The keyword arguments that `run` passes on to `shell.run` on the node."""

    env: dict[str, str]
    seconds: float
    cwd: NotRequired[str]
    inside: NotRequired[RuntimeSpec | None]


def run(
    host: Host,
    command: str | list[str],
    show: Callable[[str], None] | None = None,
    **options: Unpack[_ShellOptions],
) -> Result:
    """Runs a command on a node, and returns its exit status and the end of its output.

    `show` is called with each line of output as it arrives. The other options are those of `shell.run`.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    status = 0
    output = ""
    partial_line = ""
    truncated = False
    for piece in host.remote(shell.run)(command, **options):
        # The first byte of a piece says whether the rest is output or the exit status.
        is_last = piece[:1] == shell.STATUS
        if is_last:
            status = int(piece[1:])
            text = decoder.decode(b"", final=True)
        else:
            text = decoder.decode(piece[1:])

        if len(output) + len(text) > KEPT_CHARACTERS:
            truncated = True
        output = (output + text)[-KEPT_CHARACTERS:]

        if show:
            *lines, partial_line = (partial_line + text).split("\n")
            if partial_line and (is_last or len(partial_line) > KEPT_CHARACTERS):
                lines.append(partial_line)
                partial_line = ""
            for line in lines:
                show(line)

    if truncated:
        output = _CUT + output
    return Result(status, output)


class _Root(Host):
    """A host whose agent runs under sudo. The password, if any, precedes the agent's code on stdin."""

    def __init__(self, host: Host, password: bytes) -> None:
        super().__init__(host.name, host.connection)
        self._password = password

    def _session(self, command: str) -> Any:
        sudo = "sudo -k -S -p ''" if self._password else "sudo -n"
        channel = super()._session(f"{sudo} {command}")
        channel.sendall(self._password)
        return channel


class Sudo:
    """Gets root access on nodes through sudo.

    The user is asked for a password only where sudo requires one, and the password is tried on one node at
    a time.
    """

    def __init__(self) -> None:
        self._passwords: dict[str, bytes | None] = {}  # by node; None where the user is root already
        self._last_password = b""

    @contextlib.contextmanager
    def on(self, hosts: list[Host], wanted: bool = True) -> Iterator[tuple[list[Host], Failures]]:
        """Yields the hosts with root access, and the failures of the hosts on which sudo refused.

        If `wanted` is false, the hosts are yielded unchanged.
        """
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
        """Returns the host's sudo password: empty if sudo needs none, and None if the user is root.

        `refusal` is what sudo said when it was tried without a password.
        """
        if refusal is None:
            return None
        if not refusal:
            return b""
        if "password is required" not in refusal:
            raise Error(f"this needs root, but {refusal}. Ask the node's admin to do it")
        if not console.can_ask():
            raise Error("sudo wants a password; run this at a terminal")

        # Attempt 0 tries the password of the previous node, without a prompt.
        first_attempt = 0 if self._last_password else 1
        for attempt in range(first_attempt, 3):
            if attempt:
                typed = getpass.getpass(f"Password for sudo on {host.name}: ")
                self._last_password = typed.encode() + b"\n"
            refusal = host.remote(shell.sudo_refusal)(self._last_password)
            if not refusal:
                return self._last_password
        raise Error(f"sudo refused: {refusal}")


def _refusal(host: Host) -> str | None:
    """Tries sudo without a password, and returns its error message.

    The message is empty if sudo works, and None if the user is root already.
    """
    if host.remote(shell.is_root)():
        return None
    return host.remote(shell.sudo_refusal)()
