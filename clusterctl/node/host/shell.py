"""Runs a command, and ends it and its children when time is up or the control side disconnects."""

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

OUTPUT, STATUS = b"o", b"s"  # the first byte of each piece


def run(
    command: str | list[str],
    env: dict[str, str],
    seconds: float,
    cwd: str = "~",
    inside: RuntimeSpec | None = None,
) -> Iterator[bytes]:
    """Yields the output as it comes, then the exit status. A `command` that is a string is a shell line."""
    if isinstance(command, str):
        command = ["bash" if shutil.which("bash") else "sh", "-c", command]
    python, variables = runtime.resolve(**inside) if inside else ("", dict(os.environ))
    if is_root() and not inside:  # sudo may keep the user's PATH
        variables["PATH"] = variables.get("PATH", os.defpath) + ":/usr/local/sbin:/usr/sbin:/sbin"
    if inside and inside.get("container"):
        command = [python, "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command]
    yield from _pieces(command, seconds, env={**variables, **env}, cwd=Path(cwd).expanduser())


def output(*command: str, stdin: str = "") -> str | None:
    """Returns what a short program prints, or None if it is absent, fails or hangs."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, input=stdin, capture_output=True, errors="replace", timeout=20)
        return None if done.returncode else done.stdout
    return None


def checked(what: str, command: list[Any], seconds: float, **options: Any) -> Iterator[bytes]:
    """Yields empty keep-alive pieces, and refuses with the end of the output if the command fails."""
    said = b""
    with contextlib.closing(_pieces(list(map(str, command)), seconds, **options)) as pieces:
        for piece in pieces:
            if piece[:1] == OUTPUT:
                said = (said + piece[1:])[-4000:]
            elif piece[1:] != b"0":
                end = "\n".join(said.decode(errors="replace").strip().splitlines()[-25:])
                raise Refusal(f"{what} failed:\n{end}")
            yield b""


def _pieces(command: list[str], seconds: float, **options: Any) -> Generator[bytes, None, None]:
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
            ended = ended and ended + time.monotonic() - began  # a slow reader loses nothing
    finally:
        if child.poll() is None:
            _end(child)
        child.stdout.close()
    status = child.returncode
    yield STATUS + str(status if status >= 0 else 128 - status).encode()


def _end(child: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(1)


def sudo_refusal(data: bytes = b"") -> str:
    """Returns why sudo refuses, with the password `data` or with none; or "" if it works."""
    if not shutil.which("sudo"):
        return "there is no sudo"
    program = ["python3", "-IS", "-c", ""] if shutil.which("python3", path=os.defpath) else ["true"]
    command = ["sudo", "-k", *(["-S", "-p", ""] if data else ["-n"]), *program]
    english = {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=60, env=english)
    except subprocess.TimeoutExpired:
        return "sudo did not answer in 60 s"
    said = " ".join(done.stderr.decode(errors="replace").split())
    return (said or "sudo refused") if done.returncode else ""


def is_root() -> bool:
    return os.geteuid() == 0


def exists(path: str) -> bool:
    return Path(path).expanduser().exists()
