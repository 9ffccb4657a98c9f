"""Gets package files into each node's store, the folder from which its environments are installed.

A node downloads the files itself if it can. Otherwise the laptop downloads them and sends them to the node.
"""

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
from clusterctl.node.files import copier, downloads, endpoints, file_io
from clusterctl.node.files.inbox import sha256
from clusterctl.node.records import File, InstallSet


def cache() -> Path:
    """Returns clusterctl's cache folder on the laptop."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "clusterctl"


def uv_for(resolver: Resolver) -> File:
    """Returns a uv for the nodes: the laptop's own binary if the nodes can run it, or else a wheel."""
    if sys.platform == "linux" and platform.machine() == resolver.platform.arch:
        file = _record_of(Path(find_uv_bin()))
        return file | {"name": f"uv-{str(file['sha256'])[:12]}"}  # two locks may hold two releases
    return with_checksums(resolver.files(["uv>=0.10"]))[0]


def with_checksums(files: list[File]) -> list[File]:
    """Returns the files with a SHA-256 checksum each, so that every node gets the same bytes.

    A file for which the package index gives no checksum is downloaded to the laptop and hashed.
    """
    paths = obtain([file for file in files if not file["sha256"]])
    return [file | {"sha256": file["sha256"] or sha256(paths[file["name"]])} for file in files]


def deliver(
    inventory: Inventory, hosts: list[Host], files: list[File], donors: Iterable[Host] = ()
) -> Failures:
    """Puts package files into the store of each host, and returns the errors by node.

    No two of `hosts` may share a store folder. `donors` are nodes that already have the files, which are
    copied from there if they cannot be downloaded.
    """
    stores = {host.name: f"{folder(inventory, host)}/store" for host in hosts}

    def download(host: Host) -> list[str]:
        env = variables(inventory, host.name)
        try:
            for size in host.remote(downloads.fetch)(stores[host.name], files, env):
                advance(int(size))
        except Unreachable:
            raise
        except Error:
            pass  # the node has no internet access or no credentials, so the laptop sends the files
        return host.remote(downloads.absent)(stores[host.name], [file["name"] for file in files])

    total_bytes = len(hosts) * sum(file["size"] for file in files)
    with console.bytes_bar("Downloading", total_bytes) as advance:
        absent, failures = each(hosts, download)

    incomplete_hosts = [host for host in hosts if absent.get(host.name)]
    missing_files = [file for file in files if any(file["name"] in names for names in absent.values())]
    try:
        donor_stores = {host: f"{folder(inventory, host)}/store" for host in donors}
        paths = obtain(missing_files, donor_stores)
        _, send_failures = send(incomplete_hosts, paths, stores)
    except Error as error:
        return failures | {host.name: error for host in incomplete_hosts}
    return failures | send_failures


def obtain(files: list[File], donors: Mapping[Host, str] | None = None) -> dict[str, Path]:
    """Gets package files onto the laptop, and returns their paths by file name.

    A file that is not local is downloaded. If the download fails, the file is copied from one of `donors`,
    which maps nodes to their store folders.
    """
    paths = {}
    for file in files:
        local_path = _local_path(file)
        if local_path:
            paths[file["name"]] = local_path

    remote_files = [file for file in files if file["name"] not in paths]
    to_download = [file | {"login": _authorization(file["url"])} for file in remote_files]
    store = cache() / "files"
    cause = ""
    try:
        with console.bytes_bar("Downloading here", sum(file["size"] for file in files)) as advance:
            if to_download:
                for size in downloads.fetch(str(store), to_download, {}):
                    advance(int(size))
    except (Refusal, OSError) as error:
        cause = f" ({error})"

    for file in files:
        path = paths.setdefault(file["name"], store / file["name"])
        for donor, donor_store in (donors or {}).items():
            if not path.exists():
                _pull(donor, f"{donor_store}/{file['name']}", path, file["sha256"])
        if not path.exists():
            raise Error(
                f"neither the node nor this machine can get {file['name']}{cause}; "
                "check this machine's network, or see docs/guides/set-up-python.md for mirrors"
            )
    return paths


def _local_path(file: File) -> Path | None:
    """Returns the path in a file's `file:` URL if that file exists with the right checksum, or else None."""
    path = Path(unquote(urlsplit(file["url"]).path))
    exists = file["url"].startswith("file:") and path.is_file()
    return path if exists and file["sha256"] in (None, sha256(path)) else None


def _record_of(path: Path) -> File:
    """Returns the download record (name, URL and checksum) of a file on the laptop."""
    return File(name=path.name, url=path.absolute().as_uri(), sha256=sha256(path), size=0)


def _authorization(url: str) -> str | None:
    """Returns the HTTP Authorization header for a URL on a private package index, or None.

    The credentials come from uv's and pip's environment variables, or else from ~/.netrc. They are never sent
    to a node.
    """
    server = urlsplit(url)
    credentials = None
    settings = [value for name, value in os.environ.items() if re.match(r"(UV|PIP)_.*(INDEX|LINKS)", name)]
    for index_url in re.findall(r"https?://[^\s,]+", " ".join(settings)):
        index = urlsplit(index_url)
        address = index.netloc.rpartition("@")[2]
        if index.username and index.scheme == server.scheme and address == server.netloc:
            credentials = f"{unquote(index.username)}:{unquote(index.password or '')}"

    with contextlib.suppress(OSError, netrc.NetrcParseError):
        entry = netrc.netrc().hosts.get(server.hostname or "")
        if entry and not credentials:
            user, _, password = entry
            credentials = f"{user}:{password}"

    if not credentials:
        return None
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def _pull(host: Host, remote: str, path: Path, digest: str | None = None) -> None:
    """Copies one file from a node to `path` on the laptop.

    Nothing is written if the node lacks the file, or if the file's checksum is not `digest`.
    """
    source = endpoints.CopySource(remote, host.remote)
    wanted = {"sha256": digest} if digest else {}
    entries = {name: entry | wanted for name, entry in source.describe([""]).items()}
    try:
        copier.copy(source, endpoints.CopyTarget(path), entries)
    except OSError as error:
        raise Error(f"cannot write to {path.parent}: {error.strerror}; set XDG_CACHE_HOME") from None


def wheel_from_source(
    inventory: Inventory, host: Host, resolver: Resolver, lock: InstallSet, source: File
) -> File:
    """Returns the wheel of a source archive, building it on `host` unless the laptop has it cached."""
    torch_wheels = [wheel["name"] for wheel in lock["wheels"] if wheel["name"].startswith("torch-")]
    build_inputs = repr((source["sha256"], resolver.platform, torch_wheels))
    cache_folder = cache() / "built" / hashlib.sha256(build_inputs.encode()).hexdigest()[:16]

    if not any(cache_folder.glob("*.whl")):
        _build(inventory, host, resolver, lock, source)
        _fetch_built_wheel(host, f"{folder(inventory, host)}/built", cache_folder)
    return _record_of(next(cache_folder.glob("*.whl")))


def _build(inventory: Inventory, host: Host, resolver: Resolver, lock: InstallSet, source: File) -> None:
    """Sends a source archive and its build requirements to a node, and builds the wheel there."""
    console.say(f"Building {source['name']} on {host.name}")
    archive = obtain([source])[source["name"]]
    build_tools = with_checksums(resolver.files(_build_requirements(archive)))
    failures = deliver(inventory, [host], [*environments.files_of(lock), *build_tools, source])
    if failures:
        raise failed(failures)

    env = variables(inventory, host.name)
    try:
        list(host.remote(environments.build, wait=600)(folder(inventory, host), lock, source["name"], env))
    except Error as error:
        raise failed({host.name: error}) from None


def _fetch_built_wheel(host: Host, output_folder: str, cache_folder: Path) -> None:
    """Moves the wheel that a node has just built into the laptop's cache."""
    names = host.remote(file_io.tree)(output_folder)
    wheel = next(name for name in names if name.endswith(".whl"))
    _pull(host, f"{output_folder}/{wheel}", cache_folder / Path(wheel).name)
    if not any(cache_folder.glob("*.whl")):
        raise Error(f"{wheel} was damaged on its way from {host.name}; try again, and check that node's disk")
    host.remote(file_io.delete)(output_folder)


def _build_requirements(archive: Path) -> list[str]:
    """Returns the packages that are needed to build a source archive, according to its pyproject.toml."""
    pyproject = tomllib.loads(_read_pyproject(archive).decode())
    return pyproject.get("build-system", {}).get("requires", ["setuptools"])


def _read_pyproject(archive: Path) -> bytes:
    """Returns the top-level pyproject.toml of a zip or tar source archive, or b"" if there is none."""

    def is_pyproject(name: str) -> bool:
        return name.split("/")[1:] == ["pyproject.toml"]

    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for name in filter(is_pyproject, zipped.namelist()):
                return zipped.read(name)
        return b""

    with tarfile.open(archive) as tar:
        for member in tar:
            file = tar.extractfile(member) if is_pyproject(member.name) else None
            if file:
                return file.read()
    return b""
