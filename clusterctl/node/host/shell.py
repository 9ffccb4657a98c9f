"""Runs commands on a node, and kills them and their children on a timeout or if the laptop disconnects."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from .. import Refusal
from ..records import RuntimeSpec
from . import runtime

# The first byte of each piece that `run` yields says what the rest is.
OUTPUT = b"o"
STATUS = b"s"


def run(
    command: str | list[str],
    env: dict[str, str],
    seconds: float,
    cwd: str = "~",
    inside: RuntimeSpec | None = None,
) -> Iterator[bytes]:
    """Runs a command, and yields its output as it arrives, followed by its exit status.

    A `command` that is a string is run by a shell. With `inside`, it runs in that runtime's environment.
    """
    if isinstance(command, str):
        command = ["bash" if shutil.which("bash") else "sh", "-c", command]

    if inside:
        python, variables = runtime.resolve(**inside)
        if inside.get("container"):
            command = [python, "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command]
    else:
        variables = dict(os.environ)
        if is_root():  # sudo may keep the user's PATH
            variables["PATH"] = variables.get("PATH", os.defpath) + ":/usr/local/sbin:/usr/sbin:/sbin"
    yield from _pieces(command, seconds, env={**variables, **env}, cwd=Path(cwd).expanduser())


def output(*command: str, stdin: str = "") -> str | None:
    """Returns what a short program prints, or None if it is absent, fails or hangs."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, input=stdin, capture_output=True, errors="replace", timeout=20)
        return None if done.returncode else done.stdout
    return None


def checked(what: str, command: list[Any], seconds: float, **options: Any) -> Iterator[bytes]:
    """Runs a command, and raises Refusal with the end of its output if it fails.

    While the command runs, this yields empty pieces, which keep the SSH session alive.
    """
    recent = b""
    with contextlib.closing(_pieces(list(map(str, command)), seconds, **options)) as pieces:
        for piece in pieces:
            if piece[:1] == OUTPUT:
                recent = (recent + piece[1:])[-4000:]
            elif piece[1:] != b"0":
                end = "\n".join(recent.decode(errors="replace").strip().splitlines()[-25:])
                raise Refusal(f"{what} failed:\n{end}")
            yield b""


def _pieces(command: list[str], seconds: float, **options: Any) -> Generator[bytes, None, None]:
    """Starts a command, and yields OUTPUT pieces and then one STATUS piece. Kills the command if closed
    early.
    """
    deadline = time.monotonic() + seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # how a local node's session ends
    child = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True, **options
    )
    assert child.stdout
    pipe = child.stdout.fileno()

    ended = None
    try:
        while ended is None or time.monotonic() < ended + 1:  # its daemons may keep the pipe open
            if ended is None and child.poll() is not None:
                ended = time.monotonic()
            if ended is None and time.monotonic() > deadline:
                raise Refusal(f"it did not end in {seconds:g} s, and was stopped")

            ready = select.select([pipe], [], [], 0.5)[0]
            more = os.read(pipe, 1 << 20) if ready else b""
            if ready and not more:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.5)
                    break

            began = time.monotonic()
            yield OUTPUT + more  # sending even an empty piece detects a lost connection
            if ended:  # time spent waiting for a slow reader does not count, so no output is lost
                ended += time.monotonic() - began
    finally:
        if child.poll() is None:
            _end(child)
        child.stdout.close()

    status = child.returncode
    if status < 0:  # killed by a signal, which shells report as 128 plus its number
        status = 128 - status
    yield STATUS + str(status).encode()


def _end(child: subprocess.Popen[bytes]) -> None:
    """Ends a command's process group: with SIGTERM, and then with SIGKILL at most a second later."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(1)


def sudo_refusal(data: bytes = b"") -> str:
    """Tests sudo, with the password `data` or with none. Returns the reason it fails, or "" if it works."""
    if not shutil.which("sudo"):
        return "there is no sudo"
    program = ["python3", "-IS", "-c", ""] if shutil.which("python3", path=os.defpath) else ["true"]
    password_options = ["-S", "-p", ""] if data else ["-n"]
    command = ["sudo", "-k", *password_options, *program]
    english = {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=60, env=english)
    except subprocess.TimeoutExpired:
        return "sudo did not answer in 60 s"

    if not done.returncode:
        return ""
    reason = " ".join(done.stderr.decode(errors="replace").split())
    return reason or "sudo refused"


def is_root() -> bool:
    return os.geteuid() == 0


def exists(path: str) -> bool:
    return Path(path).expanduser().exists()
