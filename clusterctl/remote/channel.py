"""A local process with the face of a Paramiko channel, which is all that Fabric asks of a session."""

import contextlib
import os
import selectors
import subprocess
from typing import IO, cast


class ProcessChannel:
    def __init__(self, prefix: list[str], env: dict[str, str] | None = None) -> None:
        self._prefix, self._env = prefix, env
        self._timeout: float | None = None

    def exec_command(self, command: str) -> None:
        # Its own session has no terminal, so nothing that it starts can prompt.
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [*self._prefix, command],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=self._env,
            start_new_session=True,
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        os.set_blocking(self._stdin.fileno(), False)

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def _ready(self, pipe: IO[bytes] | None, event: int) -> int:
        if pipe is None or pipe.closed:
            raise BrokenPipeError
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, event)
            if not selector.select(self._timeout):
                raise TimeoutError
        return pipe.fileno()

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._ready(self._stdin, selectors.EVENT_WRITE), rest) :]

    def recv(self, size: int) -> bytes:
        return os.read(self._ready(self._process.stdout, selectors.EVENT_READ), size)

    def recv_stderr(self, size: int) -> bytes:
        return os.read(self._ready(self._process.stderr, selectors.EVENT_READ), size)

    def shutdown_write(self) -> None:
        self._stdin.close()

    def exit_status_ready(self) -> bool:
        return self._process.poll() is not None

    def recv_exit_status(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        self.shutdown_write()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
