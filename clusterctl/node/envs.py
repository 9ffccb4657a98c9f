"""Environments that clusterctl builds. Nothing here uses the network: all it needs is in the store.

FOLDER/store/          uv, the wheels, and perhaps an interpreter's archive
FOLDER/pythons/        interpreters that were sent
FOLDER/NAME/           a virtual environment
FOLDER/NAME/lock.json  what it was built from (see playbook/locks.py). Written last: without it, it is debris
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import platform
import shutil
import subprocess
import time
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from . import Refusal, facts, files, runtime, service, shell

FORMAT = 1
LOCK = "lock.json"
KEPT = 2  # environments, besides the one that Ray runs in
INSTALL_SECONDS = 3600
BUILD_SECONDS = 6 * 3600  # flash-attn compiles for hours

_DESCRIBE = """
import json, os, platform, sys, sysconfig
headers = os.path.exists(sysconfig.get_path("include") + "/Python.h")
usable = platform.python_implementation() == "CPython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
print(json.dumps(usable and {"version": platform.python_version(), "headers": headers}))
"""
_INSTALLED = """
import json, importlib.metadata as m
print(json.dumps({d.metadata["Name"]: [d.version, d.requires or []] for d in reversed(list(m.distributions()))
                  if d.metadata["Name"]}))
"""


def find(folder: str, wish: str) -> dict[str, Any] | None:
    """The lock of the newest whole environment that was built for `wish` and still fits this node."""
    for path in _whole(Path(folder).expanduser()):
        lock = files.read_json(path / LOCK)
        if lock.get("wish") == wish and lock["format"] == FORMAT and _runs(path, lock):
            return lock if lock["driver"] or not _driver() else None
    return None


def _whole(folder: Path) -> list[Path]:
    locks = sorted(folder.glob("*/" + LOCK), key=lambda lock: -lock.stat().st_mtime)
    return [lock.parent for lock in locks]


def _runs(path: Path, lock: dict[str, Any]) -> bool:
    """An upgrade of the system may have replaced the interpreter."""
    return facts.tool(str(path / "bin/python"), "-V").split()[1:] == [lock["python"]["version"]]


def _driver() -> int:
    """The major version of NVIDIA's driver, or 0."""
    text = facts.tool("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").partition(".")[0]
    return int(text) if text.isdigit() else 0


def describe(inside: dict[str, Any] | None = None) -> dict[str, Any]:
    """What decides which builds fit this node. With a runtime, its Python and its packages."""
    libc, version = platform.libc_ver()
    if libc != "glibc":
        raise Refusal("its C library is not glibc, for which Ray's wheels are built; use [runtime] image")
    found: dict[str, Any] = {"arch": platform.machine(), "glibc": version, "driver": _driver()}
    if inside:
        python, env = runtime.resolve(**inside)
        done = subprocess.run([python, "-c", _INSTALLED], env=env, cwd="/", capture_output=True, timeout=100)
        if done.returncode or not _python(python):
            raise Refusal(f"{python} is not CPython 3.8 or later; mend [runtime] python")
        return {**found, "pythons": _python(python), "installed": json.loads(done.stdout.splitlines()[-1])}
    folders = [Path(folder) for folder in os.get_exec_path() if os.path.isdir(folder)]  # noqa: PTH112
    paths = {path.resolve() for at in folders for name in ("python3", "python3.1?") for path in at.glob(name)}
    programs = [str(path) for path in sorted(paths) if "shims" not in path.parts]  # a shim may point anywhere
    return {**found, "pythons": [python for path in programs for python in _python(path)]}


def _python(path: str) -> list[dict[str, Any]]:
    found = json.loads(facts.tool(path, "-I", "-c", _DESCRIBE).strip().rpartition("\n")[2] or "false")
    return [{**found, "path": path}] if found else []


def install(folder: str, lock: dict[str, Any], cluster: str) -> Iterator[bytes]:
    with _Workshop.open(folder, lock["uv"], {}) as shop:
        path = shop.folder / lock["name"]
        if not ((path / LOCK).exists() and _runs(path, lock)):
            files.delete(path / LOCK)
            files.delete(path)
            yield from shop.environment(path, lock["python"], lock["wheels"], "--compile-bytecode")
            with (path / "pyvenv.cfg").open() as file:  # all of it is on the disk before the lock says so
                ctypes.CDLL(None).syncfs(file.fileno())
        files.write_json(path / LOCK, {**lock, "format": FORMAT})
        _prune(shop.folder, cluster)


def build(folder: str, lock: dict[str, Any], source: str, env: dict[str, str]) -> Iterator[bytes]:
    """Leaves the wheel of `source` in FOLDER/built."""
    with _Workshop.open(folder, lock["uv"], env) as shop:
        files.delete(shop.folder / "built")
        command = ["build", "--wheel", "--out-dir", shop.folder / "built", shop.store / source, "--python"]
        what, python = f"building {source}", (yield from shop.interpreter(lock["python"]))
        try:
            yield from shop.uv(what, *command, python, "--find-links", shop.store, seconds=BUILD_SECONDS)
        except Refusal as error:
            if "No module named" not in str(error):
                raise
            # Such as flash-attn, which is compiled against the torch that it will run with.
            if lock["wheels"]:
                yield from shop.environment(shop.scratch / "env", lock["python"], lock["wheels"])
                python = shop.scratch / "env/bin/python"
            shop.env["PATH"] = f"{python.parent}:{shop.env.get('PATH', os.defpath)}"
            yield from shop.uv(what, *command, python, "--no-build-isolation", seconds=BUILD_SECONDS)


def add(folder: str, lock: dict[str, Any], requirements: list[str]) -> Iterator[bytes]:
    """Install into an environment of the user's, taking no more of the lock's wheels than is needed."""
    with _Workshop.open(folder, lock["uv"], {}) as shop:
        for wheel in lock["wheels"]:
            (shop.scratch / wheel["name"]).symlink_to(shop.store / wheel["name"])
        options = [
            "--python",
            lock["python"]["path"],
            "--find-links",
            shop.scratch,
            "--no-build",
            "--compile-bytecode",
        ]
        yield from shop.uv("installing", "pip", "install", *options, "--", *requirements)


def _prune(folder: Path, cluster: str) -> None:
    running = service.state(cluster).get("spec", {}).get("runtime", {}).get("python") or ""
    whole = _whole(folder)
    kept = whole[:KEPT] + [path for path in whole if f"/{path.name}/" in running]
    for path in {made.parent for made in folder.glob("*-*/pyvenv.cfg")} - set(kept):
        files.delete(path / LOCK)
        shutil.rmtree(path, ignore_errors=True)
    locks = [files.read_json(path / LOCK) for path in kept]
    if all(lock.get("format") == FORMAT for lock in locks):
        needed = {file["name"] for lock in locks for file in files_of(lock)}
        for path in (folder / "store").iterdir():
            if path.name not in needed:
                path.unlink()


def files_of(lock: dict[str, Any]) -> list[dict[str, Any]]:
    archive = lock["python"].get("archive")
    return [lock["uv"], *lock["wheels"], *([archive] if archive else [])]


class _Workshop:
    """uv, a scratch folder, and the sole right to change FOLDER, which uv's processes inherit."""

    def __init__(self, folder: Path, turn: int, env: dict[str, str]) -> None:
        self.folder, self.store, self.scratch = folder, folder / "store", folder / "scratch"
        self._turn = turn
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        self.env = {**inherited, **env, "UV_CACHE_DIR": str(self.scratch / "cache"), "UV_NO_CONFIG": "1"}

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: str, uv: dict[str, Any], env: dict[str, str]) -> Iterator[_Workshop]:
        path = Path(folder).expanduser()
        with (path / "turn").open("w") as turn:
            _await_turn(turn.fileno(), path)
            shop = cls(path, turn.fileno(), env)
            files.delete(shop.scratch)
            shop.scratch.mkdir()
            try:
                (shop.scratch / "uv").write_bytes(_program(shop.store / uv["name"]))
                (shop.scratch / "uv").chmod(0o755)
                yield shop
            finally:
                shutil.rmtree(shop.scratch, ignore_errors=True)

    def uv(self, what: str, *arguments: Any, seconds: float = INSTALL_SECONDS) -> Iterator[bytes]:
        command = [self.scratch / "uv", "--offline", "--no-progress", *arguments]
        if arguments[0] in ("pip", "build"):
            command.insert(5, "--no-index")
        return shell.checked(what, command, seconds, env=self.env, cwd=self.scratch, pass_fds=[self._turn])

    def interpreter(self, python: dict[str, Any]) -> Generator[bytes, None, Path]:
        if "archive" not in python:
            return Path(python["path"])
        major, minor, patch = map(int, python["version"].split("."))
        arch, pythons = platform.machine(), self.folder / "pythons"
        key = f"cpython-{python['version']}-linux-{arch}-gnu"
        entry = {"name": "cpython", "arch": {"family": arch}, "os": "linux", "libc": "gnu"}
        url = (self.store / python["archive"]["name"]).as_uri()
        listing = self.scratch / "pythons.json"
        files.write_json(
            listing, {key: {**entry, "major": major, "minor": minor, "patch": patch, "url": url}}
        )
        options = ["--no-bin", "--install-dir", pythons, "--python-downloads-json-url", listing]
        yield from self.uv("unpacking Python", "python", "install", "--compile-bytecode", *options, key)
        return pythons / key / f"bin/python{major}.{minor}"

    def environment(
        self, path: Path, python: dict[str, Any], wheels: list[dict[str, Any]], *options: str
    ) -> Iterator[bytes]:
        base = yield from self.interpreter(python)
        yield from self.uv("making the environment", "venv", "--no-project", "--python", base, path)
        paths = [self.store / wheel["name"] for wheel in wheels]
        yield from self.uv("installing", "pip", "install", "--no-deps", "--python", path, *options, *paths)


def _await_turn(handle: int, folder: Path) -> None:
    deadline = time.monotonic() + 60
    while True:
        try:
            return fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Refusal(f"another clusterctl is installing in {folder}; try again after it") from None
            time.sleep(0.2)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return None  # Lustre is often mounted without locks


def _program(uv: Path) -> bytes:
    if uv.suffix != ".whl":
        return uv.read_bytes()
    with zipfile.ZipFile(uv) as wheel:
        return wheel.read(next(name for name in wheel.namelist() if name.endswith("/scripts/uv")))
