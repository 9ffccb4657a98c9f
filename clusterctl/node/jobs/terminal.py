"""`python -m clusterctl.node.jobs.terminal GPUS`: the job of `shell`. It serves one session, and
ends with it.

It listens on a socket in a private folder, which tunnel.py brings to the laptop. The laptop connects three
times: for control, for stdin and stdout, and for stderr. Control is lines of JSON. The laptop sends a
`TerminalRequest`, and then {"size": ...} or {"signal": ...}; the answer is the command's exit status.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn, TypedDict

from .. import Refusal
from ..agent import tunnel
from ..files import file_io
from ..host import procs

# Protocol, not to be reworded: begins a line of the run's log. JSON with the node and the folder follows.
LISTENING = "the shell listens at "
VISIBLE = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
GRACE_SECONDS = 2  # for what the command leaves behind: once to end by itself, and once after a signal


class TerminalRequest(TypedDict):
    words: list[str]  # one is a shell line; several are a program and its arguments; none is a shell
    size: list[int] | None  # the terminal's rows and columns, if there is one
    term: str


class ShellSetting:
    """The one KEY=VALUE setting of a shell's run, by which its state is told from that of a job."""

    STORED_KEY = "shell.gpus"  # part of the stored format of state.json. No job has such a key

    def __init__(self, gpus: int) -> None:
        self.gpus = gpus

    def stored(self) -> str:
        return f"{self.STORED_KEY}={self.gpus}"


def is_shell(settings: list[str] | None) -> bool:
    """Returns whether the `settings` of a run's state hold a `ShellSetting`."""
    keys = [setting.partition("=")[0] for setting in settings or ()]
    return ShellSetting.STORED_KEY in keys


def _command(words: list[str], folder: Path) -> list[str]:
    """A ~/.bashrc may activate another Python or choose other GPUs, so ours are set again after it."""
    bash = shutil.which("bash")
    if words:
        return words if words[1:] else [bash or "sh", "-c", words[0]]
    lines = ["[ -f ~/.bashrc ] && . ~/.bashrc", f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"]
    lines += [f"export {name}={shlex.quote(os.environ[name])}" for name in VISIBLE if name in os.environ]
    (folder / "bashrc").write_text("\n".join([*lines, 'PS1="(clusterctl) $PS1"', ""]))
    return [bash, "--rcfile", str(folder / "bashrc")] if bash else ["sh"]


def _prepare_child() -> None:
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):  # Ray may have them ignored
        signal.signal(number, signal.SIG_DFL)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _pump(source: int, target: int, done: Callable[[], object] = lambda: None) -> threading.Thread:
    def copy() -> None:
        with contextlib.suppress(OSError):  # which is how a pty reports its end
            for data in iter(lambda: os.read(source, 1 << 16), b""):
                while data:
                    data = data[os.write(target, data) :]
        done()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


class Session:
    """The command, with its streams joined to the laptop's."""

    def __init__(self, request: TerminalRequest, streams: int, errors: int, folder: Path) -> None:
        self._pty: int | None = None
        if request["size"]:
            self._pty, end = os.openpty()
            self._resize(request["size"])
            os.environ["TERM"] = request["term"]
            theirs = [end] * 3
            _pump(streams, self._pty)
            self._outputs = [_pump(self._pty, streams)]
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            theirs = [stdin[0], stdout[1], stderr[1]]
            _pump(streams, stdin[1], lambda: os.close(stdin[1]))
            self._outputs = [_pump(stdout[0], streams), _pump(stderr[0], errors)]
        self._child = subprocess.Popen(
            ["sh", "-c", 'exec "$@"', "sh", *_command(request["words"], folder)],  # sh reports a missing one
            stdin=theirs[0],
            stdout=theirs[1],
            stderr=theirs[2],
            cwd=Path.home(),
            start_new_session=True,
            preexec_fn=_prepare_child,
        )
        for descriptor in set(theirs):
            os.close(descriptor)

    def _resize(self, size: list[int]) -> None:
        if self._pty is not None:
            fcntl.ioctl(self._pty, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def obey(self, control: IO[bytes]) -> None:
        """Follow the laptop's orders until its connection ends, and then tell the main thread."""
        with contextlib.suppress(OSError, ValueError):
            for order in map(json.loads, control):
                if "size" in order:
                    self._resize(order["size"])
                else:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self._child.pid, order["signal"])
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)

    def wait(self) -> int:
        """Returns the command's exit status, once all its processes have ended and their output is sent."""
        pid = status = 0
        while pid != self._child.pid:  # the others are orphans that this process has adopted
            pid, status = os.wait()
        deadline = time.monotonic() + GRACE_SECONDS
        for output in self._outputs:
            output.join(max(0, deadline - time.monotonic()))
        _end_descendants()
        for output in self._outputs:
            output.join()  # the end of the connection interrupts this
        return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _end_descendants() -> None:
    roots = [procs.identity(os.getpid())]
    procs.send(procs.members(None, roots), signal.SIGHUP)  # an interactive shell ignores SIGTERM
    procs.end(None, roots, GRACE_SECONDS)


def _leave(number: int, _: Any) -> NoReturn:
    _ignore_signals()
    raise Refusal("its connection ended" if number == signal.SIGHUP else "it was asked to stop")


def _ignore_signals() -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def serve(listener: socket.socket, folder: Path) -> None:
    """Refuses unless the session ends well. The status of an interactive shell says nothing about that."""
    try:
        listener.settimeout(tunnel.SILENT_SECONDS)
        control, streams, errors = (listener.accept()[0] for _ in range(3))
        orders = control.makefile("rb")
        request: TerminalRequest = json.loads(orders.readline())
    except (OSError, ValueError):
        raise Refusal(f"nobody connected to it in {tunnel.SILENT_SECONDS} s") from None
    session = Session(request, streams.fileno(), errors.fileno(), folder)
    listening = threading.Thread(target=session.obey, args=(orders,), daemon=True)
    listening.start()
    status = session.wait()
    with contextlib.suppress(OSError, Refusal):
        streams.shutdown(socket.SHUT_WR)
        errors.shutdown(socket.SHUT_WR)
        control.sendall(b"%d\n" % status)
        listening.join()  # the tunnel ends with the folder, and must deliver all this first
    if status and (request["words"] or not request["size"]):
        raise Refusal(f"its command ended with status {status}")


def main() -> int:
    if sys.argv[1] == "0":  # with the variables unset, it would see every card
        os.environ.update(dict.fromkeys(VISIBLE, ""))
    live = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).parent  # which a container shares with its node
    procs.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="shell-", dir=live) as folder:
        os.environ["TMUX_TMPDIR"] = folder  # or tmux would join a server outside the reservation
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(Path(folder, tunnel.SOCKET)))
        listener.listen()
        Path(folder, tunnel.SEEN).touch()
        try:
            for number in (signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, _leave)
            place = {"node": file_io.read_json(live / "spec.json")["node"], "folder": folder}
            print(LISTENING + json.dumps(place), flush=True)
            serve(listener, Path(folder))
        except Refusal as error:
            Path(os.environ["CLUSTERCTL_RUN_DIR"], "error.txt").write_text(f"{error}\n")
            return 1
        finally:
            _ignore_signals()
            _end_descendants()
    return 0


if __name__ == "__main__":
    sys.exit(main())
