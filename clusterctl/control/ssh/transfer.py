"""Sends files from the laptop to nodes, with checksums.

A large amount is uploaded only once, and the nodes pass it on to each other.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from clusterctl.control import console
from clusterctl.control.ssh.fleet import WIDTH, Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.passing import DISK_SECONDS, NodeTarget, pass_on
from clusterctl.errors import BadInput, Error
from clusterctl.node.files import copier, digests, endpoints, file_io, inbox

T = TypeVar("T")
Place = str | Mapping[str, str]  # a path on the nodes: the same for all, or one for each by name
Lacking = dict[str, dict[str, int]]  # for each node, the bytes that each file needs

SENDERS = 8  # they share one uplink, and each holds a few pieces in memory
PASSING_BYTES = 16 << 20  # nodes pass files on to each other if that saves at least this much upload


def send(
    hosts: Iterable[Host],
    local: Path | Mapping[str, Path],
    remote: Place,
    *,
    mode: int | None = None,
    delete: bool = False,
    check: bool = False,
    remember: bool = False,
) -> tuple[dict[str, list[str]], Failures]:
    """Copies `local` to the path `remote` on each host. `local` is a file, a folder, or files by name.

    Returns the names that changed on each node, and the failures. `delete` removes all else from the
    folder. With `check`, nothing is changed. With `remember`, the nodes cache the files' digests.
    """
    source = _LocalFiles(_listing(local) if isinstance(local, Path) else local, mode, remember)
    hosts = list(hosts)

    def compare(host: Host) -> copier.CopyResult:
        if delete:
            host.remote(inbox.may_prune)(at(remote, host))
        return source.copy_to(NodeTarget(host, at(remote, host)), send=False, check=check)

    found, failures = each(hosts, compare)
    lacking = {name: result.lacking for name, result in found.items()}
    if any(lacking.values()) and not check:
        what = local.name if isinstance(local, Path) else console.count(len(local), "file")
        compared = [host for host in hosts if host.name in found]
        failures |= _deliver(source, compared, remote, lacking, f"Sending {what}")

    names = {name: result.changed for name, result in found.items() if name not in failures}
    if delete:
        hosts = [host for host in hosts if host.name in names]
        keep = list(source.paths)

        def prune(host: Host) -> list[str]:
            return host.remote(inbox.prune, wait=DISK_SECONDS)(at(remote, host), keep, check)

        if check:
            removed, prune_failures = each(hosts, prune)
        else:
            removed, prune_failures = Turns(hosts, remote).run(prune)
        names = {name: names[name] + removed[name] for name in removed}
        failures = failures | prune_failures
    return names, failures


def _deliver(
    source: "_LocalFiles", hosts: list[Host], remote: Place, lacking: Lacking, title: str
) -> Failures:
    """Copies the files that the hosts lack, and returns the failures.

    Large amounts are passed from node to node first. Whatever is still missing after that is sent from the
    laptop.
    """
    turns = Turns([host for host in hosts if lacking[host.name]], remote)
    sizes = {host.name: sum(lacking[host.name].values()) for host in turns.first}
    targets = {host: NodeTarget(host, at(remote, host)) for host in hosts}

    holders = [targets[host] for host in hosts if host.cluster and not lacking[host.name]]
    waiting = [targets[host] for host in turns.first if host.cluster]
    waiting.sort(key=lambda target: sizes[target.host.name])
    # If no node has the files yet, the first one must get them from the laptop.
    served_by_nodes = waiting if holders else waiting[1:]
    saved_bytes = sum(sizes[target.host.name] for target in served_by_nodes)

    with console.bytes_bar(title, sum(sizes.values())) as advance, contextlib.closing(source):
        if saved_bytes >= PASSING_BYTES:
            names = list({name for needed in lacking.values() for name in needed})
            pass_on(holders, waiting, names, lambda target: source.copy_to(target, advance))
        _, failures = turns.run(lambda host: source.copy_to(targets[host], advance), SENDERS)
        return failures


def at(place: Place, host: Host) -> str:
    """Returns the path on this host, given either one path for all hosts or a path for each host name."""
    return place if isinstance(place, str) else place[host.name]


class Turns:
    """Orders work on a folder that several nodes may share, as over NFS.

    Among the nodes that share a folder, one is the leader and works first. The others work after the leader
    has finished.
    """

    def __init__(self, hosts: list[Host], place: Place) -> None:
        self._hosts = hosts
        self._failures = Failures()
        self._leader = {host.name: host.name for host in hosts}
        if len(hosts) > 1:
            ticket = secrets.token_hex(4)
            self._leader, self._failures = each(
                hosts, lambda host: host.remote(inbox.claim)(at(place, host), ticket, host.name)
            )
            each(self.first, lambda host: host.remote(inbox.release)(at(place, host), ticket))

    @property
    def first(self) -> list[Host]:
        """The leaders: one host from each set of hosts that share the folder."""
        return [host for host in self._hosts if self._leader.get(host.name) == host.name]

    def shared(self, failures: Failures) -> Failures:
        """Returns the leaders' failures, repeated for each node that shares a failed leader's folder.

        Nodes that failed while the leaders were chosen are included.
        """
        inherited = {name: failures[leader] for name, leader in self._leader.items() if leader in failures}
        return self._failures | inherited

    def run(self, step: Callable[[Host], T], width: int = WIDTH) -> tuple[dict[str, T], Failures]:
        """Runs `step` on the leaders and then on the other hosts, and returns the results and failures."""
        results, failures = each(self.first, step, width)
        failures = self.shared(failures)
        followers = [host for host in self._hosts if host.name not in results and host.name not in failures]
        follower_results, follower_failures = each(followers, step, width)
        return results | follower_results, failures | follower_failures


def _listing(local: Path, name: str = "") -> dict[str, Path]:
    """Returns the files at or below `local`, by their relative names.

    Symbolic links are followed, since a model hub's cache is made of links.
    """
    if not local.is_dir():
        if not local.is_file() and not name:
            raise BadInput(f"{local}: no such file or folder; check the path")
        return {name: local} if local.is_file() else {}
    if name and any(local.samefile(above) for above in local.parents):
        return {}  # a link that leads back to a folder above it

    found: dict[str, Path] = {}
    with _reading():
        for entry in sorted(local.iterdir()):
            found |= _listing(entry, f"{name}/{entry.name}" if name else entry.name)
    return found


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turns an OSError from reading a local file into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{error.filename}: cannot be read here: {error.strerror}") from None


class _LocalFiles(endpoints.Files):
    """The laptop's files as the source of a copy.

    Their sizes and times are recorded at the start, so that all nodes get the same version. Each file is
    checksummed only once.
    """

    def __init__(self, paths: Mapping[str, Path], mode: int | None, remember: bool) -> None:
        super().__init__(paths)
        self._lock = threading.Lock()
        self._closed = False
        self._sums: dict[tuple[str, int], str] = {}
        with _reading():
            found = super().describe(list(paths))
        missing = [path for name, path in paths.items() if name not in found]
        if missing:
            raise BadInput(f"{missing[0]}: no such file; check the path")
        self._entries = {
            name: entry | {"mode": mode or entry["mode"], "remember": remember}
            for name, entry in found.items()
        }

    def close(self) -> None:
        """Stops the sending threads, which must not go on after Ctrl-C."""
        self._closed = True

    def copy_to(
        self,
        target: NodeTarget,
        advance: Callable[[int], None] | None = None,
        send: bool = True,
        check: bool = False,
    ) -> copier.CopyResult:
        """Copies the files to one node, and calls `advance` with the number of bytes of each piece sent."""

        def report_progress(size: int) -> None:
            if self._closed:
                raise Error("interrupted")
            if advance:
                advance(size)

        with _reading():
            result = copier.copy(self, target, self._entries, send=send, check=check, advance=report_progress)
        if result.failed:
            raise Error(
                f"{self.paths[min(result.failed)]} arrived with a wrong checksum {copier.TRIES} times; "
                "check that nothing writes to it here, and check the node's disk"
            )
        return result

    def describe(self, names: Sequence[str]) -> endpoints.Entries:
        """Returns the files' current entries, or raises an error if a file has changed since the start.

        The copier would otherwise send the new content to only some of the nodes.
        """
        now = super().describe(names)
        for name in names:
            if name not in now or copier.version(now[name]) != copier.version(self._entries[name]):
                raise Error(
                    f"{self.paths[name]} changed while it was sent; try again once nothing writes to it"
                )
        return now

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        """Returns, for each file, the checksums of its first bytes up to each of the given sizes."""
        with self._lock:
            found = {name: [self._digest(name, size) for size in ends] for name, ends in sizes.items()}
        self.describe(list(sizes))
        return found

    def _digest(self, name: str, size: int) -> str:
        if (name, size) not in self._sums:
            path = Path(self.paths[name])
            is_whole = size == self._entries[name]["size"]
            self._sums[name, size] = digests.sha256(path) if is_whole else file_io.checksum(path, size)
        return self._sums[name, size]
