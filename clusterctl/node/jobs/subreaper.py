"""Runs a job's command so that none of its descendants outlives the command or the caller (its owner).

The command's parent is a subreaper, so processes that detach themselves stay below it. The subreaper is
detached too, since Ray kills the children of a worker that ends. It is controlled through a socket, whose
closing tells it that its owner has died.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from ..host import procs
from . import arguments

LINGER_SECONDS = 2  # how long processes that the command leaves behind, such as `tee`, get to end
SAVE_SECONDS = 15  # the same after SIGTERM, for what its processes have started since


class Command:
    """A job's command, running below a subreaper process that cleans up all of its descendants.

    If the process that created this object dies first, the subreaper kills the command, and then runs the
    command `if_orphaned`. The subreaper keeps the file descriptor `lock` open until then.
    """

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        if_orphaned: Sequence[str] = (),
        lock: int | None = None,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._code: int | None = None
        import_root = __file__.rsplit("/", __name__.count(".") + 1)[0]  # the folder that holds our package
        with theirs:
            starter = subprocess.Popen(
                [sys.executable, "-E", "-S", "-B", "-m", __name__],
                cwd=import_root,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=[] if lock is None else [lock],
            )
        assert starter.stdout
        self.output = starter.stdout

        command, env = arguments.hidden(command, env)
        options = {"args": command, "env": env, "cwd": os.getcwd()}  # noqa: PTH109
        self._write(json.dumps([options, if_orphaned]).encode() + b"\n")
        starter.wait()

    def send(self, number: int) -> None:
        """Sends the signal `number` to all of the command's processes."""
        self._write(bytes([number]))

    def _write(self, request: bytes) -> None:
        with contextlib.suppress(OSError):  # the subreaper has ended
            self._socket.sendall(request)

    def wait(self, seconds: float) -> int | None:
        """Waits up to `seconds` for all the command's processes to end. Returns its exit status, or else
        None.
        """
        if self._code is None and select.select([self._socket], [], [], seconds)[0]:
            self._code = -signal.SIGKILL  # if the subreaper was killed
            with contextlib.suppress(OSError, ValueError):
                self._code = int(self._socket.recv(64))
        return self._code


def _watch(child: int, owner: socket.socket) -> int | None:
    """Forwards the owner's signals to the command and reaps its processes, until the command has ended.

    Returns the command's exit status, or None if the owner has died. SIGTERM ends a shell at once, while its
    program may still be saving. So every process that got the signal is waited for, until the owner times out
    and sends SIGKILL.
    """
    code = None
    ended = 0.0
    linger = LINGER_SECONDS
    saving: list[str | None] = []

    while code is None or time.monotonic() < ended + linger:
        if select.select([owner], [], [], 0.05)[0]:
            request = owner.recv(1)
            if not request:
                return None
            if request[0] == signal.SIGKILL:
                return -signal.SIGKILL if code is None else code
            members = procs.members(None, [procs.identity(os.getpid())])
            saving = [procs.identity(pid) for pid in members - {os.getpid()}]
            procs.send(members, request[0])
            linger = SAVE_SECONDS

        if any(map(procs.living, saving)):
            ended = time.monotonic()
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == child:
                    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    ended = time.monotonic()
        except ChildProcessError:
            break
    return code


def _run(options: dict[str, Any], owner: socket.socket) -> int | None:
    """Starts and watches the command, and then kills what is left of it. Returns the result of `_watch`."""
    try:
        child = subprocess.Popen(**options, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {options['args'][0]}: {error.strerror}", flush=True)
        return 127
    try:
        return _watch(child.pid, owner)
    finally:
        procs.end(None, [procs.identity(os.getpid())])


def main() -> None:
    """Runs the subreaper process: reads the command from stdin, detaches, runs it and reports its status."""
    owner = socket.socket(fileno=0)
    options, if_orphaned = json.loads(owner.makefile("rb").readline())
    if os.fork():  # the owner waits for this exit before it sends a signal
        os._exit(0)

    procs.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the command would inherit the runner's

    code = _run(options, owner)
    if code is not None:
        owner.sendall(str(code).encode())
    elif if_orphaned:
        subprocess.run(if_orphaned, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os._exit(0)


if __name__ == "__main__":
    main()
