"""Sends files to nodes: streamed, verified, resumed after a break, and only those that differ."""

import contextlib
import secrets
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from clusterctl import console
from clusterctl.errors import BadInput, Error
from clusterctl.node import inbox
from clusterctl.remote.fleet import WIDTH, Failures, each
from clusterctl.remote.host import Host

T = TypeVar("T")
Place = str | Mapping[str, str]  # a path on the nodes: the same for all, or one for each by name

PIECE = 4 << 20
SENDERS = 8  # they share one uplink, and each holds a few pieces in memory
DISK_SECONDS = 1800  # for a node to checksum what it holds


def send(
    hosts: Iterable[Host],
    local: Path | Mapping[str, Path],
    remote: Place,
    *,
    mode: int | None = None,
    delete: bool = False,
    check: bool = False,
) -> tuple[dict[str, list[str]], Failures]:
    """Makes `remote` hold the file `local`, or the files of that folder, or these files by name.

    Returns the names that changed on each node, and the failures. `delete` removes all else from the
    folder. With `check`, nothing is changed.
    """
    sender = _Sender(_listing(local) if isinstance(local, Path) else local, mode)
    hosts = list(hosts)

    def look(host: Host) -> dict[str, int | None]:
        if delete:
            host.remote(inbox.may_prune)(at(remote, host))
        return sender.differing(host, at(remote, host), check)

    changed, failures = each(hosts, look)
    outdated = [host for host in hosts if changed.get(host.name) and not check]
    if outdated:
        title = f"Sending {local.name if isinstance(local, Path) else console.count(len(local), 'file')}"
        turns = Turns(outdated, remote)
        total = sum(sender.bytes_left(changed[host.name]) for host in turns.first)
        with console.bytes_bar(title, total) as advance, contextlib.closing(sender):
            failures |= turns.run(lambda host: sender.deliver(host, at(remote, host), advance), SENDERS)[1]
    names = {name: list(found) for name, found in changed.items() if name not in failures}
    if delete:
        hosts, keep = [host for host in hosts if host.name in names], list(sender.files)

        def prune(host: Host) -> list[str]:
            return host.remote(inbox.prune, wait=DISK_SECONDS)(at(remote, host), keep, check)

        removed, more = each(hosts, prune) if check else Turns(hosts, remote).run(prune)
        names, failures = {name: names[name] + removed[name] for name in removed}, failures | more
    return names, failures


def at(place: Place, host: Host) -> str:
    return place if isinstance(place, str) else place[host.name]


class Turns:
    """Serialises work on a shared folder: one node of each sharing set leads, and the others follow it."""

    def __init__(self, hosts: list[Host], place: Place) -> None:
        self._hosts, self._failures = hosts, Failures()
        self._leader = {host.name: host.name for host in hosts}
        if len(hosts) > 1:
            ticket = secrets.token_hex(4)
            self._leader, self._failures = each(
                hosts, lambda host: host.remote(inbox.claim)(at(place, host), ticket, host.name)
            )
            each(self.first, lambda host: host.remote(inbox.release)(at(place, host), ticket))

    @property
    def first(self) -> list[Host]:
        return [host for host in self._hosts if self._leader.get(host.name) == host.name]

    def shared(self, failures: Failures) -> Failures:
        """Extends the first nodes' failures to the nodes that share their folders."""
        inherited = {name: failures[leader] for name, leader in self._leader.items() if leader in failures}
        return self._failures | inherited

    def run(self, step: Callable[[Host], T], width: int = WIDTH) -> tuple[dict[str, T], Failures]:
        results, failures = each(self.first, step, width)
        failures = self.shared(failures)
        followers = [host for host in self._hosts if host.name not in results and host.name not in failures]
        more, worse = each(followers, step, width)
        return results | more, failures | worse


def _listing(local: Path, name: str = "") -> dict[str, Path]:
    """Lists the files by name. Links are followed, since a hub's cache is made of them."""
    if not local.is_dir():
        if not local.is_file() and not name:
            raise BadInput(f"{local}: no such file or folder; check the path")
        return {name: local} if local.is_file() else {}
    if name and any(local.samefile(above) for above in local.parents):
        return {}
    files: dict[str, Path] = {}
    with _reading():
        for entry in sorted(local.iterdir()):
            files |= _listing(entry, f"{name}/{entry.name}" if name else entry.name)
    return files


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{error.filename}: cannot be read here: {error.strerror}") from None


class _Sender:
    """The files to send, with the metadata that node/inbox.py takes. Each is checksummed at most once."""

    def __init__(self, files: Mapping[str, Path], mode: int | None) -> None:
        self.files, self._lock = files, threading.Lock()
        self._closed = False
        with _reading():
            found = {name: file.stat() for name, file in files.items()}
        self._facts: dict[str, dict[str, Any]] = {
            name: {"size": s.st_size, "mtime": s.st_mtime_ns, "mode": mode or stat.S_IMODE(s.st_mode) & 0o777}
            for name, s in found.items()
        }

    def close(self) -> None:
        """Stops the sending threads, which must not go on after Ctrl-C."""
        self._closed = True

    def _summed(self, name: str) -> dict[str, Any]:
        with self._lock:
            if "sha256" not in self._facts[name]:
                self._facts[name] = self._facts[name] | {"sha256": inbox.sha256(self.files[name])}
        return self._facts[name]

    def differing(self, host: Host, root: str, check: bool) -> dict[str, int | None]:
        unsure = host.remote(inbox.unsure, wait=DISK_SECONDS)(root, self._facts)
        with _reading():
            wanted = {name: self._summed(name) for name in unsure}
        return host.remote(inbox.lacking, wait=DISK_SECONDS)(root, wanted, check) if wanted else {}

    def bytes_left(self, offsets: dict[str, int | None]) -> int:
        return sum(self._facts[name]["size"] - had for name, had in offsets.items() if had is not None)

    def deliver(self, host: Host, root: str, advance: Callable[[int], None]) -> None:
        for _ in range(2):  # what a power cut left of an earlier try may be damaged
            damaged = []
            for pieces, data in self._batches(self.differing(host, root, check=False)):
                damaged += host.remote(inbox.write, wait=DISK_SECONDS)(root, pieces, data)
                advance(len(data))
            if not damaged:
                return
        raise Error(
            f"{self.files[damaged[0]]} arrived with a wrong checksum twice; "
            "check that nothing writes to it here, and check the node's disk"
        )

    def _batches(self, offsets: dict[str, int | None]) -> Iterator[tuple[list[dict[str, Any]], bytes]]:
        """Yields batches of pieces: a large file is split, and small files share a batch."""
        pieces: list[dict[str, Any]] = []
        data = b""
        for name, offset in offsets.items():
            while offset is not None:
                facts = self._summed(name)
                more = self._read(name, offset, min(PIECE - len(data), facts["size"] - offset))
                pieces.append(facts | {"name": name, "offset": offset, "length": len(more)})
                data += more
                offset = offset + len(more) if offset + len(more) < facts["size"] else None
                if len(data) == PIECE or len(pieces) == 200:
                    yield pieces, data
                    pieces, data = [], b""
        if pieces:
            yield pieces, data

    def _read(self, name: str, offset: int, length: int) -> bytes:
        if self._closed:
            raise Error("interrupted")
        with _reading(), self.files[name].open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        if len(data) < length:
            raise Error(f"{self.files[name]} shrank while it was sent; try again once nothing writes to it")
        return data
