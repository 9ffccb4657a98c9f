"""Gets files into the nodes' stores. A node downloads what it can, and this machine sends the rest."""

import base64
import contextlib
import hashlib
import netrc
import os
import platform
import re
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from uv import find_uv_bin

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes.environment import folder, variables
from clusterctl.control.runtimes.resolver import Resolver
from clusterctl.control.ssh.diagnose import Unreachable
from clusterctl.control.ssh.fleet import Failures, each, failed
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.transfer import send
from clusterctl.errors import Error
from clusterctl.node import Refusal
from clusterctl.node.envs import environments
from clusterctl.node.files import copier, downloads, file_io
from clusterctl.node.files.inbox import sha256
from clusterctl.node.records import File, InstallSet


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "clusterctl"


def uv_for(resolver: Resolver) -> File:
    if sys.platform == "linux" and platform.machine() == resolver.platform.arch:
        file = _local(Path(find_uv_bin()))
        return file | {"name": f"uv-{str(file['sha256'])[:12]}"}  # two locks may hold two releases
    return summed(resolver.files(["uv>=0.10"]))[0]


def summed(files: list[File]) -> list[File]:
    """Returns the files with a checksum for each, so that every node gets the same bytes."""
    paths = obtain([file for file in files if not file["sha256"]])
    return [file | {"sha256": file["sha256"] or sha256(paths[file["name"]])} for file in files]


def deliver(
    inventory: Inventory, hosts: list[Host], files: list[File], donors: Iterable[Host] = ()
) -> Failures:
    """Fills the stores of `hosts`, which share no folder. `donors` are nodes that hold the files already."""
    stores = {host.name: f"{folder(inventory, host)}/store" for host in hosts}

    def download(host: Host) -> list[str]:
        env = variables(inventory, host.name)
        try:
            for size in host.remote(downloads.fetch)(stores[host.name], files, env):
                advance(int(size))
        except Unreachable:
            raise
        except Error:
            pass  # it has no internet or no login, so this machine sends the files
        return host.remote(downloads.absent)(stores[host.name], [file["name"] for file in files])

    with console.bytes_bar("Downloading", len(hosts) * sum(file["size"] for file in files)) as advance:
        absent, failures = each(hosts, download)
    unserved = [host for host in hosts if absent.get(host.name)]
    lacking = [file for file in files if any(file["name"] in names for names in absent.values())]
    try:
        paths = obtain(lacking, {host: f"{folder(inventory, host)}/store" for host in donors})
        return failures | send(unserved, paths, stores)[1]
    except Error as error:
        return failures | {host.name: error for host in unserved}


def obtain(files: list[File], donors: Mapping[Host, str] | None = None) -> dict[str, Path]:
    """Returns each file's path on this machine. It is found here, downloaded, or taken from a node."""
    paths = {file["name"]: path for file in files if (path := _local_path(file))}
    rest = [file | {"login": _login(file["url"])} for file in files if file["name"] not in paths]
    store = cache() / "files"
    cause = ""
    try:
        with console.bytes_bar("Downloading here", sum(f["size"] for f in files)) as advance:
            for size in downloads.fetch(str(store), rest, {}) if rest else ():
                advance(int(size))
    except (Refusal, OSError) as error:
        cause = f" ({error})"
    for file in files:
        path = paths.setdefault(file["name"], store / file["name"])
        for donor, theirs in (donors or {}).items():
            if not path.exists():
                _pull(donor, f"{theirs}/{file['name']}", path, file["sha256"])
        if not path.exists():
            raise Error(
                f"neither the node nor this machine can get {file['name']}{cause}; "
                "check this machine's network, or see docs/guides/set-up-python.md for mirrors"
            )
    return paths


def _local_path(file: File) -> Path | None:
    path = Path(unquote(urlsplit(file["url"]).path))
    here = file["url"].startswith("file:") and path.is_file()
    return path if here and file["sha256"] in (None, sha256(path)) else None


def _local(path: Path) -> File:
    return File(name=path.name, url=path.absolute().as_uri(), sha256=sha256(path), size=0)


def _login(url: str) -> str | None:
    """Returns the header for a private index, from the environment or ~/.netrc. Nodes never get it."""
    server = urlsplit(url)
    found = None
    settings = [value for name, value in os.environ.items() if re.match(r"(UV|PIP)_.*(INDEX|LINKS)", name)]
    for index in map(urlsplit, re.findall(r"https?://[^\s,]+", " ".join(settings))):
        if index.username and (index.scheme, index.netloc.rpartition("@")[2]) == server[:2]:
            found = f"{unquote(index.username)}:{unquote(index.password or '')}"
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        entry = netrc.netrc().hosts.get(server.hostname or "")
        if entry:
            found = found or f"{entry[0]}:{entry[2]}"
    return found and f"Basic {base64.b64encode(found.encode()).decode()}"


def _pull(host: Host, remote: str, path: Path, digest: str | None = None) -> None:
    """Leaves `path` absent if the node lacks the file, or has one with another `digest`."""
    source = copier.CopySource(remote, host.remote)
    wanted = {"sha256": digest} if digest else {}
    entries = {name: entry | wanted for name, entry in source.describe([""]).items()}
    try:
        copier.copy(source, copier.CopyTarget(path), entries)
    except OSError as error:
        raise Error(f"cannot write to {path.parent}: {error.strerror}; set XDG_CACHE_HOME") from None


def built(inventory: Inventory, host: Host, resolver: Resolver, lock: InstallSet, source: File) -> File:
    """Returns the wheel of a source archive. It is built on `host`, and cached on this machine."""
    torch = [wheel["name"] for wheel in lock["wheels"] if wheel["name"].startswith("torch-")]
    key = hashlib.sha256(repr((source["sha256"], resolver.platform, torch)).encode()).hexdigest()[:16]
    kept = cache() / "built" / key
    there = folder(inventory, host)
    if not any(kept.glob("*.whl")):
        console.say(f"Building {source['name']} on {host.name}")
        tools = summed(resolver.files(_build_requirements(obtain([source])[source["name"]])))
        failures = deliver(inventory, [host], [*environments.files_of(lock), *tools, source])
        if failures:
            raise failed(failures)
        env = variables(inventory, host.name)
        try:
            list(host.remote(environments.build, wait=600)(there, lock, source["name"], env))
        except Error as error:
            raise failed({host.name: error}) from None
        name = next(name for name in host.remote(file_io.tree)(f"{there}/built") if name.endswith(".whl"))
        _pull(host, f"{there}/built/{name}", kept / Path(name).name)
        if not any(kept.glob("*.whl")):
            raise Error(f"{name} was damaged on its way from {host.name}; try again, and check that disk")
        host.remote(file_io.delete)(f"{there}/built")
    return _local(next(kept.glob("*.whl")))


def _build_requirements(archive: Path) -> list[str]:
    def is_project(name: str) -> bool:
        return name.split("/")[1:] == ["pyproject.toml"]

    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            texts = [zipped.read(name) for name in zipped.namelist() if is_project(name)]
    else:
        with tarfile.open(archive) as tar:
            texts = [file.read() for item in tar if is_project(item.name) and (file := tar.extractfile(item))]
    system = tomllib.loads(b"".join(texts[:1]).decode()).get("build-system", {})
    return system.get("requires", ["setuptools"])
