"""Builds Python environments on a node. Nothing here uses the network: all files come from FOLDER/store.

FOLDER/store/          uv, the wheels, and perhaps an interpreter's archive
FOLDER/pythons/        interpreters that were sent
FOLDER/NAME/           a virtual environment, with a CUDA toolkit in it if the lock has one
FOLDER/NAME/lock.json  its `Lock`. It is written last, so an environment without one is incomplete
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import platform
import re
import shutil
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

from .. import Refusal, paths, service
from ..checks import facts
from ..files import file_io
from ..gpus import detection
from ..host import runtime, shell, toolchain
from ..records import File, InstallSet, Interpreter, Lock, NodePlatform, RuntimeSpec

FORMAT = 1
LOCK = "lock.json"
KEPT = 2  # how many of the newest environments are kept, besides the one that Ray runs in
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


def find(folder: str, wish: str) -> Lock | None:
    """Returns the lock file of the newest working environment whose requirements have the digest `wish`."""
    for path, lock in _complete(Path(folder).expanduser()).items():
        if lock.get("wish") == wish and lock["format"] == FORMAT and _runs(path, lock):
            return lock
    return None


def _complete(folder: Path) -> dict[Path, Lock]:
    """Returns the lock file of each completely built environment in `folder`, by its path, newest first."""
    locks = sorted(folder.glob("*/" + LOCK), key=lambda lock: -lock.stat().st_mtime)
    return {lock.parent: cast(Lock, file_io.read_json(lock)) for lock in locks}


def _runs(path: Path, lock: Lock) -> bool:
    """True if the environment's Python runs and has the locked version. An OS upgrade can break it."""
    output = facts.tool(str(path / "bin/python"), "-V")
    return output.split()[1:] == [lock["python"]["version"]]


def describe(inside: RuntimeSpec | None = None, with_gpus: bool = True) -> NodePlatform:
    """Reports what decides which wheels fit this node: its architecture, glibc, GPU driver and Pythons.

    Given a runtime as `inside`, it reports only that runtime's Python, and the packages installed there.
    """
    libc, version = platform.libc_ver()
    if libc != "glibc":
        raise Refusal(
            "this node's C library is not glibc, for which Ray's wheels are built; use [runtime] image"
        )

    driver_version = detection.detect(with_gpus)["driver"]
    driver = int(driver_version.partition(".")[0] or 0)
    found: NodePlatform = {"arch": platform.machine(), "glibc": version, "driver": driver}
    if inside:
        python, env = runtime.resolve(**inside)
        installed = runtime.probe(python, env, _INSTALLED, seconds=100)
        pythons = _python(python)
        if installed is None or not pythons:
            raise Refusal(f"{python} is not CPython 3.8 or later; correct [runtime] python")
        return {**found, "pythons": pythons, "installed": installed}
    return {**found, "pythons": _pythons_on_path()}


def _pythons_on_path() -> list[Interpreter]:
    """Returns the usable Python interpreters in the folders of PATH."""
    programs: set[Path] = set()
    for folder in filter(os.path.isdir, os.get_exec_path()):
        for pattern in ("python3", "python3.1?"):
            programs.update(path.resolve() for path in Path(folder).glob(pattern))

    interpreters = []
    for program in sorted(programs):
        if "shims" not in program.parts:  # a shim may point anywhere
            interpreters += _python(str(program))
    return interpreters


def _python(path: str) -> list[Interpreter]:
    """Describes the Python at `path` in a list of one item, or returns [] unless it is CPython with a GIL."""
    output = facts.tool(path, "-I", "-c", _DESCRIBE)
    last_line = output.strip().rpartition("\n")[2]
    found = json.loads(last_line or "false")
    if not found:
        return []
    return [Interpreter(version=found["version"], headers=found["headers"], path=path)]


def install(folder: str, lock: Lock, cluster: str) -> Iterator[bytes]:
    """Builds the environment that `lock` describes, unless it already works, and deletes old environments.

    It yields empty pieces meanwhile, which keep the SSH session alive.
    """
    with _workspace(folder, lock["uv"], {}) as work:
        path = work.folder / lock["name"]
        is_working = (path / LOCK).exists() and _runs(path, lock)
        if not is_working:
            file_io.delete(path / LOCK)
            file_io.delete(path)
            yield from work.environment(path, lock, "--compile-bytecode")
            with (path / "pyvenv.cfg").open() as file:  # flush the environment before writing its lock
                ctypes.CDLL(None).syncfs(file.fileno())
        file_io.write_json(path / LOCK, {**lock, "format": FORMAT})
        _prune(work.folder, cluster)


def build(folder: str, lock: InstallSet, source: str, env: dict[str, str]) -> Iterator[bytes]:
    """Builds a wheel from the source archive `source` in the store, and leaves the wheel in FOLDER/built."""
    with _workspace(folder, lock["uv"], env) as work:
        file_io.delete(work.folder / "built")
        command = ["build", "--wheel", "--out-dir", work.folder / "built", work.store / source, "--python"]
        what = f"building {source}"
        python = yield from work.interpreter(lock["python"])
        try:
            yield from work.uv(what, *command, python, "--find-links", work.store, seconds=BUILD_SECONDS)
        except Refusal as error:
            if "No module named" not in str(error):
                raise

            # Some packages, such as flash-attn, compile against the torch that they will run with.
            if lock["wheels"]:
                yield from work.environment(work.scratch / "env", lock)
                python = work.scratch / "env/bin/python"
            if lock.get("toolkit") and "CUDA_HOME" not in env:
                work.env["CUDA_HOME"] = str(work.scratch / "env" / runtime.TOOLKIT)
            work.env.setdefault("FLASH_ATTENTION_FORCE_BUILD", "TRUE")  # or it asks GitHub, with no deadline
            work.env["PATH"] = f"{python.parent}:{work.env.get('PATH', os.defpath)}"
            yield from work.uv(what, *command, python, "--no-build-isolation", seconds=BUILD_SECONDS)


def add(folder: str, lock: InstallSet, requirements: list[str]) -> Iterator[bytes]:
    """Installs `requirements` into a user's own environment, taking only the wheels that it still needs."""
    with _workspace(folder, lock["uv"], {}) as work:
        for wheel in lock["wheels"]:
            (work.scratch / wheel["name"]).symlink_to(work.store / wheel["name"])
        options = ["--find-links", work.scratch, "--no-build", "--compile-bytecode", "--", *requirements]
        yield from work.uv("installing", "pip", "install", "--python", lock["python"]["path"], *options)


def _prune(folder: Path, cluster: str) -> None:
    """Deletes old environments and their stored files. The newest KEPT stay, as does the one Ray runs in."""
    spec = service.state(cluster).get("spec")
    running = ""
    if spec:
        running = spec["runtime"]["python"] or ""
    locks = _complete(folder)
    kept = list(locks)[:KEPT] + [path for path in locks if f"/{path.name}/" in running]
    for path in {made.parent for made in folder.glob("*-*/pyvenv.cfg")} - set(kept):
        file_io.delete(path / LOCK)
        shutil.rmtree(path, ignore_errors=True)

    if all(locks[path].get("format") == FORMAT for path in kept):
        needed = {file["name"] for path in kept for file in files_of(locks[path])}
        for path in (folder / "store").iterdir():
            if path.name not in needed:
                path.unlink()


def files_of(lock: InstallSet) -> list[File]:
    """Returns every file that an installation needs in the store: uv, the wheels and Python's archive."""
    files = [lock["uv"], *lock["wheels"], *lock.get("toolkit", [])]
    archive = lock["python"].get("archive")
    if archive:
        files.append(archive)
    return files


class _Workspace:
    """What one installation works with: a copy of uv, a scratch folder, and the file lock on FOLDER.

    uv's processes inherit the file lock.
    """

    def __init__(self, folder: Path, held: int, env: dict[str, str]) -> None:
        self.folder = folder
        self.store = folder / "store"
        self.scratch = folder / "scratch"
        self._held = held
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        self.env = {**inherited, **env, "UV_CACHE_DIR": str(self.scratch / "cache"), "UV_NO_CONFIG": "1"}

    def uv(self, what: str, *arguments: Any, seconds: float = INSTALL_SECONDS) -> Iterator[bytes]:
        """Runs uv offline, and yields keep-alive pieces. `what` names the step in the message if uv fails."""
        command = [self.scratch / "uv", "--offline", "--no-progress", *arguments]
        if arguments[0] in ("pip", "build"):
            command.insert(5, "--no-index")  # after the first two of `arguments`
        return shell.checked(what, command, seconds, env=self.env, cwd=self.scratch, pass_fds=[self._held])

    def interpreter(self, python: Interpreter) -> Generator[bytes, None, Path]:
        """Returns the path of the base interpreter, after unpacking it if it was sent as an archive."""
        if "archive" not in python:
            return Path(python["path"])

        major, minor, patch = map(int, python["version"].split("."))
        arch = platform.machine()
        pythons = self.folder / "pythons"
        key = f"cpython-{python['version']}-linux-{arch}-gnu"
        entry = {"name": "cpython", "arch": {"family": arch}, "os": "linux", "libc": "gnu"}
        url = (self.store / python["archive"]["name"]).as_uri()
        listing = self.scratch / "pythons.json"
        file_io.write_json(listing, {key: dict(entry, major=major, minor=minor, patch=patch, url=url)})

        options = ["--no-bin", "--install-dir", pythons, "--python-downloads-json-url", listing]
        yield from self.uv("unpacking Python", "python", "install", "--compile-bytecode", *options, key)
        return pythons / key / f"bin/python{major}.{minor}"

    def environment(self, path: Path, lock: InstallSet, *options: str) -> Iterator[bytes]:
        """Creates a virtual environment at `path` with the lock's wheels, pip, and the CUDA toolkit if it has
        one.
        """
        base = yield from self.interpreter(lock["python"])
        yield from self.uv("making the environment", "venv", "--no-project", "--python", base, path)
        yield from self._unpack(lock["wheels"], "--python", path, *options)

        pip = _missing_pip(path)
        if pip:
            yield from self.uv("installing pip", "pip", "install", "--python", path, *options, pip)

        if lock.get("toolkit"):
            yield from self._unpack(lock["toolkit"], "--python", path, "--target", self.scratch / "toolkit")
            toolchain.assemble(path, self.scratch / "toolkit")

    def _unpack(self, wheels: list[File], *options: Any) -> Iterator[bytes]:
        """Installs exactly these wheels from the store, without resolving dependencies."""
        stored = [self.store / wheel["name"] for wheel in wheels]
        return self.uv("installing", "pip", "install", "--no-deps", *options, *stored)


def _missing_pip(path: Path) -> Path | None:
    """Returns a wheel of pip to install if the environment lacks pip, or else None.

    Ray needs pip in the runtime to install a job's `pip` list. The wheel is the newest one that is bundled
    with virtualenv, on which Ray depends.
    """
    if any(path.glob("lib/*/site-packages/pip")):
        return None
    wheels = path.glob("lib/*/site-packages/virtualenv/seed/wheels/embed/pip-*.whl")
    return max(wheels, key=lambda wheel: list(map(int, re.findall(r"\d+", wheel.name))), default=None)


@contextlib.contextmanager
def _workspace(folder: str, uv: File, env: dict[str, str]) -> Iterator[_Workspace]:
    """Locks the environments' folder against other installations, and yields a fresh `_Workspace` in it."""
    path = Path(folder).expanduser()
    with (path / "turn").open("w") as held:
        busy = f"another clusterctl is building an environment in {path}; try again when it has finished"
        paths.await_lock(held.fileno(), 60, busy)
        work = _Workspace(path, held.fileno(), env)
        file_io.delete(work.scratch)
        work.scratch.mkdir()
        try:
            (work.scratch / "uv").write_bytes(_program(work.store / uv["name"]))
            (work.scratch / "uv").chmod(0o755)
            yield work
        finally:
            shutil.rmtree(work.scratch, ignore_errors=True)


def _program(uv: Path) -> bytes:
    """Returns the bytes of the uv executable, given either the executable itself or uv's wheel."""
    if uv.suffix != ".whl":
        return uv.read_bytes()
    with zipfile.ZipFile(uv) as wheel:
        executable = next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))
        return wheel.read(executable)
