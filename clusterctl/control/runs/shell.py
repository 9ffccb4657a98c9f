"""Follows the run of `shell`, and joins this machine's terminal and ports to it; see
node/jobs/terminal.py.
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

Listeners = dict[socket.socket, int]  # on this machine's loopback, each with the node's port that it leads to


@dataclass(frozen=True)
class ShellResult:
    run: Run
    node: str
    exit_status: int


@contextlib.contextmanager
def listen(ports: Sequence[int | str]) -> Iterator[Listeners]:
    with contextlib.ExitStack() as stack:
        listeners = {}
        for text in map(str, ports):
            numbers = [*map(int, text.split(":"))] if re.fullmatch("[0-9]{1,5}(:[0-9]{1,5})?", text) else [0]
            if not all(0 < number < 65536 for number in numbers):
                raise BadInput(f"-L is {text!r}, but ports are 1 to 65535; write it like 8888 or 9000:8888")
            try:
                listeners[stack.enter_context(socket.create_server(("127.0.0.1", numbers[0])))] = numbers[-1]
            except OSError as error:
                fix = f"name another for this machine, as in -L PORT:{numbers[-1]}"
                cause = os.strerror(error.errno or 0)
                raise Error(f"cannot listen on port {numbers[0]}: {cause}; {fix}") from None
        yield listeners


def attend(
    target: Target, run: Run, login: Callable[[str], Host], words: Sequence[str], ports: Listeners, out: int
) -> ShellResult:
    """Waits for the run's turn, and holds its session. However that ends, the run is ended too."""
    try:
        console.say(f"Submitted {run.id}", "bold")
        node, folder = _await_place(target, run)
        host = login(node)
        console.say(f"It is on {node}")
        for listener, port in ports.items():
            console.say(f"http://127.0.0.1:{listener.getsockname()[1]} leads to port {port} of {node}")
        with contextlib.closing(Host(host.name, host.connection)) as own:
            status = _Session(own, folder, out).run(words, ports)
    except BaseException:
        _stop(target, run)
        raise
    try:
        run = runs.wait(target, runs.refresh(target, run), END_SECONDS)
    except Error as error:
        if status is None:
            free = f"{run.id} ends by itself, and frees its GPUs, in about {tunnel.SILENT_SECONDS} s"
            raise Error(f"the connection to {node} was lost: {error}\n{free}") from None
    run = _stop(target, run) if run.live else run
    if status is None:
        raise Error(f"the session on {node} has ended, and {ending(target, run)}")
    return ShellResult(run, node, status)


def _stop(target: Target, run: Run) -> Run:
    try:
        return stopping.stop(target, runs.refresh(target, run), END_SECONDS)
    except Error as error:
        console.warn(f"{run.id} could not be stopped, and will end by itself: {error}")
        return run


def _await_place(target: Target, run: Run) -> tuple[str, str]:
    log, queue = LogReader(target.store, run.id), Queue()

    def look(now: Run) -> tuple[str, str] | None:
        queue.show(now)
        for line in log.new() if now.status == protocol.RUNNING else ():
            if line.text.startswith(terminal.LISTENING):
                place = json.loads(line.text.removeprefix(terminal.LISTENING))
                return place["node"], place["folder"]
        return None

    return follow_until(target, run, look)


class _Session:
    """One SSH session, which carries the streams and the ports. It is never opened again."""

    def __init__(self, host: Host, folder: str, out: int) -> None:
        self._tunnel = tunnel.Tunnel(*host.open_tunnel(folder))
        self._out = out
        self._numbers = itertools.count(1)
        self._over = threading.Event()
        self._write_error: OSError | None = None

    def run(self, words: Sequence[str], ports: Listeners) -> int | None:
        """Returns the command's exit status, or None if the session ended before it."""
        size = self._size() if os.isatty(0) and os.isatty(self._out) else None
        request = terminal.TerminalRequest(words=[*words], size=size, term=os.environ.get("TERM", "dumb"))
        with contextlib.ExitStack() as stack:
            stack.callback(self._over.set)
            if size:
                stack.callback(_set_mode, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSADRAIN)
            control, streams, errors = (stack.enter_context(self._connect()) for _ in range(3))
            _send(control, request)
            _start(self._tunnel.run, lambda *_: None)
            _start(self._ping)
            _start(self._read_input, streams)
            _start(self._forward, ports)
            outputs = [_start(self._write, streams, self._out), _start(self._write, errors, 2)]
            self._steer(control, size)
            reply = b"" if self._write_error else control.makefile("rb").readline()
            for output in outputs if reply else ():
                output.join()
        if isinstance(self._write_error, BrokenPipeError):  # as under `| head`
            return 128 + signal.SIGPIPE
        if self._write_error:
            raise Error(f"cannot write the command's output: {self._write_error.strerror}")
        return int(reply) if reply else None

    def _steer(self, control: socket.socket, size: list[int] | None) -> None:
        """Pass on the window's size and the first Ctrl-C, until the node answers or is gone."""
        interrupted = False
        while not self._write_error:
            try:
                if select.select([control], [], [], POLL_SECONDS)[0]:
                    return
                if size and size != (now := self._size()):
                    _send(control, {"size": (size := now)})
            except KeyboardInterrupt:
                if interrupted:
                    raise
                interrupted = True
                _send(control, {"signal": signal.SIGINT})

    def _size(self) -> list[int] | None:
        with contextlib.suppress(OSError):  # the terminal has been closed
            return [*reversed(os.get_terminal_size(self._out))]
        return None

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._tunnel.carry(next(self._numbers), theirs, announce=True)
        return ours

    def _ping(self) -> None:
        while not self._over.wait(tunnel.PING_SECONDS):
            self._tunnel.send(tunnel.PING)

    def _read_input(self, streams: socket.socket) -> None:
        with contextlib.suppress(OSError):  # stdin may be closed, or open only for writing, as under nohup
            while not self._over.is_set():
                if select.select([0], [], [], POLL_SECONDS)[0] and not self._over.is_set():
                    data = os.read(0, 1 << 16)
                    if not data:
                        break
                    streams.sendall(data)
        streams.shutdown(socket.SHUT_WR)

    def _write(self, link: socket.socket, descriptor: int) -> None:
        while data := link.recv(1 << 16):
            try:
                while data:
                    select.select([], [descriptor], [])  # it may not block by itself
                    data = data[os.write(descriptor, data) :]
            except OSError as error:
                self._write_error = error
                return

    def _forward(self, ports: Listeners) -> None:
        while not self._over.is_set():
            for listener in select.select([*ports], [], [], POLL_SECONDS)[0]:
                with contextlib.suppress(OSError):  # the caller has left, or there are too many
                    link = listener.accept()[0]
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._tunnel.carry(next(self._numbers), link, announce=True, port=ports[listener])


def _start(work: Callable[..., object], *arguments: object) -> threading.Thread:
    def quietly() -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):  # the session has ended
            work(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def _send(control: socket.socket, document: object) -> None:
    with contextlib.suppress(OSError):  # reading from it shows that
        control.sendall(json.dumps(document).encode() + b"\n")


def _set_mode(mode: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # the terminal has been closed
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
