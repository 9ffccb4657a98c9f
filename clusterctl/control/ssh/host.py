"""Calls functions of clusterctl.node on one machine over SSH.

The calls are answered by the agent, a Python process that is started for each session (see
node/agent/server.py).
"""

import contextlib
import inspect
import json
import shlex
import sys
import threading
import time
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import fabric
import paramiko

from clusterctl import node
from clusterctl.control.ssh.diagnose import Unreachable, Why, explain
from clusterctl.control.ssh.openssh import Local
from clusterctl.errors import Error, ErrorWithFix
from clusterctl.node.agent.server import READY, TUNNEL, frame
from clusterctl.node.agent.tunnel import SILENT_SECONDS

OPEN_SECONDS = 45
CALL_SECONDS = 120
# Acts as the newest python3.N on the PATH that runs; a shim of pyenv's may not. It has no quote, backslash
# or exclamation mark, so within single quotes it means the same in sh, csh and fish.
_NEWEST_PYTHON = shlex.join(
    [
        "sh",
        "-c",
        'n=30; while [ $n -ge 8 ]; do python3.$n -IS -c "" 2>/dev/null </dev/null && exec python3.$n "$@"; '
        "n=$((n - 1)); done; exit 1",
        "sh",
    ]
)

P = ParamSpec("P")
R = TypeVar("R")


@cache
def node_code() -> dict[str, str]:
    """Returns the source of each file of clusterctl/node, by its path in that package."""
    root = Path(node.__file__).parent
    return {file.relative_to(root).as_posix(): file.read_text("utf-8") for file in root.rglob("*.py")}


def wire_name(function: Callable[..., object]) -> str:
    """Returns the name by which a call asks a node for a function of clusterctl.node."""
    return f"{function.__module__.removeprefix('clusterctl.node.')}.{function.__name__}"


def by_name(function: Callable[..., object], args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """Returns all arguments of a call to `function` as keyword arguments."""
    parameters = inspect.signature(function).parameters
    positional = dict(zip(parameters, args, strict=False))
    return positional | named


class Host:
    """One machine on which functions of clusterctl.node can be called over SSH.

    Calls go one at a time through one session, which is opened again if it was lost.
    """

    def __init__(self, name: str, connection: fabric.Connection) -> None:
        self.name = name
        self.connection = connection
        self.cluster: str | None = None  # this and the next are set for a node of an inventory
        self.ip: str | None = None  # if the inventory gives it
        self.retired = False  # set when the command ends; no session is opened after that
        self._channel: Any = None
        self._buffer = bytearray()
        self._stderr = bytearray()

    def remote(self, function: Callable[P, R], wait: float = CALL_SECONDS) -> Callable[P, R]:
        """Returns a callable that runs a function of clusterctl.node on this host.

        An example is `host.remote(file_io.free_bytes)(path)`. Arguments and results are sent as JSON,
        except the argument `data` and what a generator yields, which are bytes.
        """
        send: Any = self.stream if inspect.isgeneratorfunction(function) else self.call
        return lambda *args, **named: send(wire_name(function), wait=wait, **by_name(function, args, named))

    def call(self, function: str, data: bytes | None = None, wait: float = CALL_SECONDS, **args: Any) -> Any:
        """Calls a function on the host by its `wire_name`, and returns the result.

        `remote` is the typed form of this method.
        """
        pieces = self.stream(function, data, wait, **args)
        while True:
            try:
                next(pieces)
            except StopIteration as end:
                return end.value

    def stream(
        self, function: str, data: bytes | None = None, wait: float = CALL_SECONDS, **args: Any
    ) -> Generator[bytes, None, Any]:
        """Calls a generator function on the host, and yields the bytes that it yields.

        The call fails after `wait` seconds without data. If the caller stops reading early, the session is
        closed.
        """
        self.open()
        channel = self._channel
        call = {"function": function, "args": args, "has_data": data is not None}
        try:
            channel.settimeout(wait)
            channel.sendall(frame(call, data or b""))
            while True:
                header = json.loads(self._read(channel, until=b"\n"))
                if "result" in header or "error" in header:
                    break
                yield self._read(channel, size=header["size"])
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | EOFError):
                raise self._session_error(error, wait) from None
            raise

        if "fix" in header:
            raise ErrorWithFix(header["problem"], header["fix"])
        if "error" in header:
            raise Error(header["error"])
        return header["result"]

    def open_tunnel(self, folder: str) -> tuple[Callable[[int], bytes], Callable[[bytes], object]]:
        """Turns the session into a tunnel to the socket in `folder` on the host.

        Returns the functions that read from and write to the tunnel, whose other end is
        node/agent/tunnel.py.
        """
        self.open()
        channel = self._channel
        channel.settimeout(SILENT_SECONDS)
        channel.sendall(frame({"function": TUNNEL, "args": {"folder": folder}}))
        return lambda size: self._read(channel, size=size), channel.sendall

    def open(self) -> None:
        """Starts the agent on the host, unless a session is already open.

        The agent runs in the Python that the inventory names, or else in `python3`, or else in the newest
        python3.N on the PATH.
        """
        if self._channel:
            return
        if self.retired:  # after Ctrl-C, a step that is still under way must not carry on
            raise Error("interrupted")
        if isinstance(self.connection, Local):
            return self._start_agent(shlex.quote(sys.executable))
        if self.python:
            home = "~/" if self.python.startswith("~/") else ""
            return self._start_agent(home + shlex.quote(self.python.removeprefix(home)))

        try:
            self._start_agent("python3")
        except Unreachable as error:
            if error.why is not Why.NO_PYTHON:
                raise
            try:
                self._start_agent(_NEWEST_PYTHON)
            except Unreachable:
                raise error from None

    @property
    def python(self) -> str | None:
        """The interpreter that the inventory names for the agent."""
        login = getattr(self.connection, "login", None)
        return login.python if login else None

    def _start_agent(self, python: str) -> None:
        """Opens a session that runs `python`, sends it the agent's code, and waits until the agent is
        ready.
        """
        script = f"{node_code()['loader.py']}\nmain({node_code()!a})".encode()
        # This line means the same in sh, csh and fish. The code comes on stdin, so no shell parses it.
        command = f"{python} -IS -c 'import sys;exec(sys.stdin.buffer.read({len(script)}))'"

        self._buffer = bytearray()
        self._stderr = bytearray()
        channel = self._session(command)
        self._channel = channel
        self._listener = threading.Thread(target=_drain_stderr, args=(channel, self._stderr), daemon=True)
        self._listener.start()

        try:
            channel.settimeout(OPEN_SECONDS)
            with contextlib.suppress(BrokenPipeError):
                channel.sendall(script)
            self._read(channel, until=READY, deadline=time.monotonic() + OPEN_SECONDS)
        except (OSError, EOFError) as error:
            failure = self._session_error(error, OPEN_SECONDS)
            self.close()
            raise failure from None

    def close(self) -> None:
        channel = self._channel
        self._channel = None
        if channel:
            channel.close()

    def _session(self, command: str) -> Any:
        """Opens an SSH session that runs the command, and returns the session's channel."""
        try:
            channel = self.connection.create_session()
            channel.exec_command(command)
        except paramiko.BadHostKeyException:
            raise explain(self.connection.host, "REMOTE HOST IDENTIFICATION HAS CHANGED") from None
        except (paramiko.SSHException, OSError) as error:
            raise Unreachable(f"cannot log in: {error}") from None
        return channel

    def _read(self, channel: Any, until: bytes = b"", size: int = 0, deadline: float = float("inf")) -> bytes:
        """Reads from the session up to and including the marker `until`, or else exactly `size` bytes."""
        buffer = self._buffer

        def has_enough() -> bool:
            if until:
                return until in buffer
            return len(buffer) >= size

        while not has_enough():
            if time.monotonic() > deadline:
                raise TimeoutError
            more = channel.recv(1 << 20)
            if not more:
                raise EOFError
            buffer += more

        end = buffer.index(until) + len(until) if until else size
        taken = bytes(buffer[:end])
        del buffer[:end]
        return taken

    def _session_error(self, error: BaseException, wait: float) -> Unreachable:
        """Returns the error for a session that timed out or ended, with the cause from ssh's stderr."""
        host = self.connection.host
        if isinstance(error, TimeoutError):
            return Unreachable(f"no answer for {wait:g} s", f"Check that `ssh {host} true` works")
        self._listener.join(0.5)  # a jump host's ssh may hold the pipe open
        return explain(host, self._stderr.decode(errors="replace"), self.python or "python3")


def _drain_stderr(channel: Any, stderr: bytearray) -> None:
    """Reads a session's stderr until it closes, so that the pipe never fills.

    The last 8,000 bytes are kept in `stderr`.
    """
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(TimeoutError):
                more = channel.recv_stderr(1 << 16)
                if not more:
                    return
                stderr[:] = (stderr + more)[-8000:]
