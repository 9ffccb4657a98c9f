"""The job behind `clusterctl shell`, which serves one terminal session and then ends.

It is started as `python -m clusterctl.node.jobs.terminal GPUS`, and listens on a socket in a private folder.
agent/tunnel.py forwards that socket to the laptop.

The laptop connects three times: for control, for stdin and stdout, and for stderr. On the control
connection it sends lines of JSON: a `TerminalRequest`, and then {"size": ...} or {"signal": ...}.
The answer is the command's exit status.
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
    """The laptop's first message in a `shell` session: the command to run, and the terminal to run it in."""

    words: list[str]  # one word is a shell line, several are a command, and none starts a shell
    size: list[int] | None  # the terminal's rows and columns, if there is one
    term: str


class ShellSetting:
    """The KEY=VALUE setting that marks a run as a `clusterctl shell` session, with its GPU count."""

    STORED_KEY = "shell.gpus"  # part of the stored format of state.json. No job has such a key

    def __init__(self, gpus: int) -> None:
        self.gpus = gpus

    def stored(self) -> str:
        return f"{self.STORED_KEY}={self.gpus}"


def is_shell(settings: list[str] | None) -> bool:
    """True if a run with these stored `settings` is a `clusterctl shell` session, and not a job."""
    keys = [setting.partition("=")[0] for setting in settings or ()]
    return ShellSetting.STORED_KEY in keys


def _command(words: list[str], folder: Path) -> list[str]:
    """Returns the command line for a session: the user's command, or else an interactive shell.

    A ~/.bashrc may activate another Python or choose other GPUs. So the interactive shell gets a startup file
    in `folder`, which sets PATH and the visible GPUs again after ~/.bashrc.
    """
    bash = shutil.which("bash")
    if len(words) > 1:
        return words
    if words:
        return [bash or "sh", "-c", words[0]]
    lines = ["[ -f ~/.bashrc ] && . ~/.bashrc", f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"]
    lines += [f"export {name}={shlex.quote(os.environ[name])}" for name in VISIBLE if name in os.environ]
    (folder / "bashrc").write_text("\n".join([*lines, 'PS1="(clusterctl) $PS1"', ""]))
    return [bash, "--rcfile", str(folder / "bashrc")] if bash else ["sh"]


def _prepare_child() -> None:
    """Restores the keyboard signals in the command's process, and gives it its controlling terminal."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):  # Ray may have them ignored
        signal.signal(number, signal.SIG_DFL)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _pump(source: int, target: int, done: Callable[[], object] = lambda: None) -> threading.Thread:
    """Starts a thread that copies from one file descriptor to another until EOF, and then calls `done`."""

    def copy() -> None:
        with contextlib.suppress(OSError):  # which is how a pty reports its end
            for data in iter(lambda: os.read(source, 1 << 16), b""):
                while data:
                    written = os.write(target, data)
                    data = data[written:]
        done()

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


class Session:
    """The running command of a `shell` session, with its input and output connected to the laptop."""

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
            stdin_read, stdin_write = os.pipe()
            stdout_read, stdout_write = os.pipe()
            stderr_read, stderr_write = os.pipe()
            theirs = [stdin_read, stdout_write, stderr_write]
            _pump(streams, stdin_write, lambda: os.close(stdin_write))
            self._outputs = [_pump(stdout_read, streams), _pump(stderr_read, errors)]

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

    def follow_control(self, control: IO[bytes]) -> None:
        """Applies the laptop's resize and signal messages. On disconnect, signals the main thread."""
        with contextlib.suppress(OSError, ValueError):
            for message in map(json.loads, control):
                if "size" in message:
                    self._resize(message["size"])
                else:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self._child.pid, message["signal"])
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)

    def wait(self) -> int:
        """Returns the command's exit status, once all its processes have ended and their output is sent."""
        pid = 0
        status = 0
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
    """Ends every process below this one: first by SIGHUP and SIGTERM, and after a grace period by SIGKILL."""
    roots = [procs.identity(os.getpid())]
    procs.send(procs.members(None, roots), signal.SIGHUP)  # an interactive shell ignores SIGTERM
    procs.end(None, roots, GRACE_SECONDS)


def _leave(number: int, _: Any) -> NoReturn:
    """Handles SIGHUP and SIGTERM by raising Refusal in the main thread, which ends the session."""
    _ignore_signals()
    if number == signal.SIGHUP:
        raise Refusal("the shell's connection ended")
    raise Refusal("the shell was asked to stop")


def _ignore_signals() -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def serve(listener: socket.socket, folder: Path) -> None:
    """Accepts the laptop's connections, runs the session, and sends the exit status back.

    Raises Refusal if nobody connects or the command fails. An interactive shell's exit status is not a
    failure.
    """
    try:
        listener.settimeout(tunnel.SILENT_SECONDS)
        control, streams, errors = (listener.accept()[0] for _ in range(3))
        messages = control.makefile("rb")
        request: TerminalRequest = json.loads(messages.readline())
    except (OSError, ValueError):
        raise Refusal(f"nobody connected to the shell in {tunnel.SILENT_SECONDS} s") from None

    session = Session(request, streams.fileno(), errors.fileno(), folder)
    listening = threading.Thread(target=session.follow_control, args=(messages,), daemon=True)
    listening.start()
    status = session.wait()

    with contextlib.suppress(OSError, Refusal):
        streams.shutdown(socket.SHUT_WR)
        errors.shutdown(socket.SHUT_WR)
        control.sendall(b"%d\n" % status)
        listening.join()  # the tunnel ends with the folder, and must deliver all this first

    is_interactive = not request["words"] and request["size"]
    if status and not is_interactive:
        raise Refusal(f"the shell's command ended with status {status}")


def main() -> int:
    """Runs the job of one `shell` session. Returns 1 if it fails, with the reason in the run's error.txt."""
    if sys.argv[1] == "0":  # with the variables unset, the command would see every GPU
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
