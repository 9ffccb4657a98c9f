"""Wraps a local process in the interface of a Paramiko channel, for Fabric's commands and for SFTP."""

import contextlib
import math
import os
import select
import selectors
import threading
import time
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO, cast


class ProcessChannel:
    """A local process, usually `ssh`, that can be used like a Paramiko channel.

    The process is started with the words of `prefix`, followed by the command to run.
    """

    def __init__(self, prefix: list[str], env: dict[str, str] | None = None) -> None:
        self._prefix = prefix
        self._env = env
        self._timeout: float | None = None
        self._closed = False
        self._stdin_lock = threading.Lock()

    def exec_command(self, command: str) -> None:
        words = [*self._prefix, command]
        # A process in a new session has no terminal, so neither it nor its children can prompt.
        self._process = Popen(
            words, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=self._env, start_new_session=True
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        os.set_blocking(self._stdin.fileno(), False)

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def _ready(self, pipe: IO[bytes] | None, event: int) -> int:
        """Waits until the pipe can be read or written, and returns its file descriptor.

        The wait is made of short polls, since a `close` from another thread, as after Ctrl-C, would not
        interrupt it.
        """
        assert pipe
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        with selectors.DefaultSelector() as selector:
            with self._stdin_lock:
                if pipe.closed:
                    raise BrokenPipeError
                descriptor = selector.register(pipe, event).fd
            while not selector.select(0.25):
                if self._closed:
                    raise BrokenPipeError
                if time.monotonic() > deadline:
                    raise TimeoutError
        return descriptor

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            descriptor = self._ready(self._stdin, selectors.EVENT_WRITE)
            with self._stdin_lock:  # once stdin is closed, another file may reuse its descriptor
                if self._stdin.closed:
                    raise BrokenPipeError
                written = os.write(descriptor, rest)
                rest = rest[written:]

    def send(self, data: bytes | str) -> int:
        self.sendall(data.encode() if isinstance(data, str) else data)
        return len(data)

    def recv_ready(self) -> bool:
        """True if the process has written output that can be read without waiting."""
        stdout = cast(IO[bytes], self._process.stdout)
        readable, _, _ = select.select([stdout], [], [], 0)
        return bool(readable)

    def get_name(self) -> str:
        return self._prefix[-1]

    def get_pty(self, **size: int) -> None:
        """Makes ssh ask for a remote terminal.

        The size is ignored, since the local ssh has no terminal to copy a size from.
        """
        self._prefix = ["-tt" if word == "-T" else word for word in self._prefix]

    def resize_pty(self, width: int, height: int) -> None:
        pass

    def recv(self, size: int) -> bytes:
        return os.read(self._ready(self._process.stdout, selectors.EVENT_READ), size)

    def recv_stderr(self, size: int) -> bytes:
        return os.read(self._ready(self._process.stderr, selectors.EVENT_READ), size)

    def shutdown_write(self) -> None:
        with self._stdin_lock:
            self._stdin.close()

    def exit_status_ready(self) -> bool:
        return self._process.poll() is not None

    def recv_exit_status(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        self._closed = True
        self.shutdown_write()
        self._process.terminate()
        with contextlib.suppress(TimeoutExpired):
            self._process.wait(2)
