"""Connects this machine's terminal and ports to a run of `clusterctl shell`.

The other end, on the node, is node/jobs/terminal.py.
"""

import contextlib
import itertools
import json
import os
import re
import select
import signal
import socket
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.runs import runs, stopping
from clusterctl.control.runs.logs import LogReader
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.control.runs.waiting import Queue, ending, follow_until
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node.agent import tunnel
from clusterctl.node.jobs import terminal

END_SECONDS = 60  # for the run to end after its session
POLL_SECONDS = 0.1

# Listening sockets on this machine's loopback, each with the port on the node that it is forwarded to.
Listeners = dict[socket.socket, int]


@dataclass(frozen=True)
class ShellResult:
    """The outcome of `clusterctl shell`: its ended run, the node that it ran on, and the command's status."""

    run: Run
    node: str
    exit_status: int


@contextlib.contextmanager
def listen(ports: Sequence[int | str]) -> Iterator[Listeners]:
    """Listens on the local port of each -L option, and closes the sockets when the block ends."""
    with contextlib.ExitStack() as stack:
        listeners = {}
        for option in ports:
            local_port, node_port = _parse_ports(str(option))
            try:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", local_port)))
            except OSError as error:
                fix = f"name another for this machine, as in -L PORT:{node_port}"
                cause = os.strerror(error.errno or 0)
                raise Error(f"cannot listen on port {local_port}: {cause}; {fix}") from None
            listeners[listener] = node_port
        yield listeners


def _parse_ports(text: str) -> tuple[int, int]:
    """Parses an -L option, PORT or LOCAL:REMOTE, into the local port and the port on the node."""
    if re.fullmatch("[0-9]{1,5}(:[0-9]{1,5})?", text):
        numbers = [int(part) for part in text.split(":")]
        if all(0 < number < 65536 for number in numbers):
            return numbers[0], numbers[-1]
    raise BadInput(f"-L is {text!r}, but ports are 1 to 65535; write it like 8888 or 9000:8888")


def attend(
    target: Target, run: Run, login: Callable[[str], Host], words: Sequence[str], ports: Listeners, out: int
) -> ShellResult:
    """Waits for a shell's run to start, and runs the user's session in it. The run ends with the session.

    `words` is the command to run, and its output is written to the file descriptor `out`.
    """
    try:
        console.say(f"Submitted {run.id}", "bold")
        node, folder = _wait_for_terminal(target, run)
        host = login(node)
        console.say(f"The shell is on {node}")
        for listener, port in ports.items():
            console.say(f"http://127.0.0.1:{listener.getsockname()[1]} leads to port {port} of {node}")

        with contextlib.closing(Host(host.name, host.connection)) as session_host:
            status = _Session(session_host, folder, out).run(words, ports)
    except BaseException:
        _stop(target, run)
        raise

    try:
        run = runs.wait(target, runs.refresh(target, run), END_SECONDS)
    except Error as error:
        if status is None:
            free = f"{run.id} ends by itself, and frees its GPUs, in about {tunnel.SILENT_SECONDS} s"
            raise Error(f"the connection to {node} was lost: {error}\n{free}") from None

    if run.live:
        run = _stop(target, run)
    if status is None:
        raise Error(f"the session on {node} has ended, and {ending(target, run)}")
    return ShellResult(run, node, status)


def _stop(target: Target, run: Run) -> Run:
    """Stops a shell's run. A failure is only a warning, since the run ends by itself without a session."""
    try:
        return stopping.stop(target, runs.refresh(target, run), END_SECONDS)
    except Error as error:
        console.warn(f"{run.id} could not be stopped, and will end by itself: {error}")
        return run


def _wait_for_terminal(target: Target, run: Run) -> tuple[str, str]:
    """Waits until the run's terminal is listening, and returns its node and the folder of its socket."""
    log = LogReader(target.store, run.id)
    queue = Queue()

    def find_terminal(now: Run) -> tuple[str, str] | None:
        queue.show(now)
        if now.status != protocol.RUNNING:
            return None

        for line in log.new():
            if line.text.startswith(terminal.LISTENING):
                place = json.loads(line.text.removeprefix(terminal.LISTENING))
                return place["node"], place["folder"]
        return None

    return follow_until(target, run, find_terminal)


class _Session:
    """The SSH session that carries a shell's input, output and forwarded ports. It never reconnects."""

    def __init__(self, host: Host, folder: str, out: int) -> None:
        self._tunnel = tunnel.Tunnel(*host.open_tunnel(folder))
        self._out = out
        self._numbers = itertools.count(1)
        self._over = threading.Event()
        self._write_error: OSError | None = None

    def run(self, words: Sequence[str], ports: Listeners) -> int | None:
        """Runs the command on the node. Returns its exit status, or None if the session ended first."""
        size = self._size() if os.isatty(0) and os.isatty(self._out) else None
        request = terminal.TerminalRequest(words=list(words), size=size, term=os.environ.get("TERM", "dumb"))

        with contextlib.ExitStack() as stack:
            stack.callback(self._over.set)
            if size:
                stack.callback(_set_mode, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSADRAIN)

            control = stack.enter_context(self._connect())
            streams = stack.enter_context(self._connect())  # stdin and stdout
            errors = stack.enter_context(self._connect())
            _send(control, request)

            _start_thread(self._tunnel.run, lambda *_: None)
            _start_thread(self._ping)
            _start_thread(self._read_input, streams)
            _start_thread(self._forward, ports)
            outputs = [_start_thread(self._write, streams, self._out), _start_thread(self._write, errors, 2)]

            self._relay_events(control, size)
            reply = b"" if self._write_error else control.makefile("rb").readline()
            if reply:
                for output in outputs:
                    output.join()

        if isinstance(self._write_error, BrokenPipeError):  # as under `| head`
            return 128 + signal.SIGPIPE
        if self._write_error:
            raise Error(f"cannot write the command's output: {self._write_error.strerror}")
        return int(reply) if reply else None

    def _relay_events(self, control: socket.socket, size: list[int] | None) -> None:
        """Sends window resizes and the first Ctrl-C to the node, until the command or the session ends."""
        interrupted = False
        while not self._write_error:
            try:
                if select.select([control], [], [], POLL_SECONDS)[0]:
                    return
                new_size = self._size() if size else None
                if size and new_size != size:
                    size = new_size
                    _send(control, {"size": size})
            except KeyboardInterrupt:
                if interrupted:
                    raise
                interrupted = True
                _send(control, {"signal": signal.SIGINT})

    def _size(self) -> list[int] | None:
        """Returns the local terminal's rows and columns, or None if the terminal has been closed."""
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._out)
            return [rows, columns]
        return None

    def _connect(self) -> socket.socket:
        """Opens a new connection through the tunnel to the terminal on the node."""
        ours, theirs = socket.socketpair()
        self._tunnel.carry(next(self._numbers), theirs, announce=True)
        return ours

    def _ping(self) -> None:
        """Pings the node regularly, since the node ends a session that has gone quiet."""
        while not self._over.wait(tunnel.PING_SECONDS):
            self._tunnel.send(tunnel.PING)

    def _read_input(self, streams: socket.socket) -> None:
        """Sends this process's stdin to the command, until stdin or the session ends."""
        with contextlib.suppress(OSError):  # stdin may be closed, or open only for writing, as under nohup
            while not self._over.is_set():
                if select.select([0], [], [], POLL_SECONDS)[0] and not self._over.is_set():
                    data = os.read(0, 1 << 16)
                    if not data:
                        break
                    streams.sendall(data)
        streams.shutdown(socket.SHUT_WR)

    def _write(self, link: socket.socket, descriptor: int) -> None:
        """Writes the command's output from `link` to a local file descriptor, and records a failed write."""
        while data := link.recv(1 << 16):
            try:
                while data:
                    select.select([], [descriptor], [])  # the descriptor may be non-blocking
                    written = os.write(descriptor, data)
                    data = data[written:]
            except OSError as error:
                self._write_error = error
                return

    def _forward(self, ports: Listeners) -> None:
        """Accepts connections on the local ports, and carries each through the tunnel to the node's port."""
        while not self._over.is_set():
            ready, _, _ = select.select(list(ports), [], [], POLL_SECONDS)
            for listener in ready:
                with contextlib.suppress(OSError):  # the client has left, or too many files are open
                    link = listener.accept()[0]
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._tunnel.carry(next(self._numbers), link, announce=True, port=ports[listener])


def _start_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Runs `work` in a daemon thread, and ignores the errors that it gets when the session ends."""

    def quietly() -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):  # the session has ended
            work(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def _send(control: socket.socket, document: object) -> None:
    """Sends a line of JSON to the terminal on the node."""
    with contextlib.suppress(OSError):  # a lost connection is noticed by the next read
        control.sendall(json.dumps(document).encode() + b"\n")


def _set_mode(mode: list[Any]) -> None:
    """Restores the local terminal's settings, as `termios.tcgetattr` returned them."""
    with contextlib.suppress(termios.error):  # the terminal has been closed
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
