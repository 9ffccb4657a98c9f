"""A run folder, as its runner sees it."""

import contextlib
import fcntl
import os
import platform
import shutil
import sys
import time
from importlib import metadata
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

from clusterctl import __version__
from clusterctl.node import files
from clusterctl.node.runtime import PACKAGES
from clusterctl.runner import protocol, secrets


class RunFolder:
    def __init__(self, path: Path, secret_names: list[str]) -> None:
        self.path, self._secrets = path, secret_names
        self.state: dict[str, Any] = {"format": protocol.FORMAT, "started": time.time()}
        self.state |= files.read_json(path / protocol.STATE)

    @classmethod
    def take(cls, order: dict[str, Any]) -> Self:
        """Make the folder, or take it over for a resume, and store the job and its code in it."""
        folder = cls(Path(order["runs"]).expanduser() / order["id"], order["job"]["secrets"])
        folder.path.mkdir(parents=True, exist_ok=True)
        folder._lock()
        if not order.get("revivals"):
            for name in (protocol.STOP, protocol.CODE):
                files.delete(folder.path / name)
            shutil.copytree(
                Path.cwd(), folder.path / protocol.CODE, ignore=shutil.ignore_patterns("__pycache__")
            )
            folder.state["queued"] = time.time()
        stored = {key: order[key] for key in ("id", "job", "asked", "command", "bundles")}
        files.write_json(
            folder.path / protocol.JOB, {"format": protocol.FORMAT, **stored, "versions": _versions()}
        )
        files.write_json(folder.path / protocol.ORDER_FILE, order)
        folder.state |= {key: order[key] for key in ("submission", "cluster", "settings")}
        folder.state |= {"name": order["job"]["name"], "message": "", "ended": None}
        return folder

    def _lock(self) -> None:
        """Held until this process ends. Some network disks have no locks; `submit` checks first too."""
        try:
            fcntl.flock(
                os.open(self.path / protocol.LOCK, os.O_WRONLY | os.O_CREAT, 0o600),
                fcntl.LOCK_EX | fcntl.LOCK_NB,
            )
        except BlockingIOError:
            sys.exit(f"{self.path.name} is running already")
        except OSError:
            pass

    def record(self, **changes: Any) -> None:
        self.state |= changes
        try:
            files.write_json(self.path / protocol.STATE, self.state)
        except OSError as error:  # on a full disk, Ray's record of the job still tells how it ended
            print(f"cannot write {protocol.STATE}: {error}")

    def log(self, line: str) -> None:
        self._append(f"{line}\n".encode())

    def keep_output(self, pipe: BufferedReader) -> None:
        """Copy the engine's output to the log by whole lines, so that no secret is split and missed."""
        rest = b""
        while piece := pipe.read1(1 << 16):
            rest += piece
            end = len(rest) if len(rest) > 1 << 20 else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
            self._append(rest[:end])
            rest = rest[end:]
        self._append(rest and rest + b"\n")

    def _append(self, lines: bytes) -> None:
        with contextlib.suppress(OSError), (self.path / protocol.LOG).open("ab") as log:
            log.write(secrets.hide(lines, self._secrets))

    def stop_asked(self) -> bool:
        return (self.path / protocol.STOP).exists()

    def explain(self, code: int) -> str:
        """The engine's own account of its failure, or else the end of its log."""
        account = secrets.hide(files.tail(self.path / protocol.ERROR, 60).encode(), self._secrets).decode()
        ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return account or f"the job {ending}. Its log ends:\n{files.tail(self.path / protocol.LOG)}"


def _versions() -> dict[str, str]:
    found = {"clusterctl": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
