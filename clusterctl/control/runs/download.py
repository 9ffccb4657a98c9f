"""Downloads a folder from the head to this machine, with the copier of node/files/copier.py."""

import itertools
import json
import os
import stat
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from clusterctl.control import console
from clusterctl.control.runs.store import SshStore, Store
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal
from clusterctl.node.files import copier, copy_source, copy_target, endpoints
from clusterctl.node.files.copy_source import Range
from clusterctl.node.files.endpoints import Entries
from clusterctl.node.files.listing import Entry

T = TypeVar("T")

REQUEST_BYTES = 80_000  # the most for one call, which without SSH is sent as a command-line argument
SLOWEST_DISK = 10e6  # bytes per second; it sets the time allowed for a checksum


def download(store: Store, source: str, folder: Path, entries: Entries) -> int:
    """Copies `entries` of the head's folder `source` into the local `folder`. Returns their size."""
    target = endpoints.CopyTarget(folder.absolute())
    regular = copier.of_kind(entries, "file")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, entry in entries.items():
            if entry["kind"] in ("file", "folder"):
                _remove_link(folder, name)

        local = target.look(regular)
        wanted = {name: entry | {"mode": _mode(entry, local.get(name))} for name, entry in regular.items()}
        with console.bytes_bar(f"Copying {source}", _bytes_to_copy(wanted, local)) as advance:
            result = copier.copy(_OnHead(store, source), target, entries | wanted, advance=advance)
    except OSError as error:
        path = error.filename2 or error.filename or folder
        raise BadInput(f"cannot write {shown(str(path))}: {error.strerror}; choose another folder") from None
    except Refusal as error:
        raise BadInput(f"cannot fetch into {folder}, so choose another folder: {error}") from None

    in_the_way = [name for name, reason in result.failed.items() if reason == copier.CONFLICT]
    if in_the_way:
        raise BadInput(
            f"cannot write {shown(str(folder / in_the_way[0]))}: it is a folder; choose another folder"
        )
    if result.failed:
        names = ", ".join(shown(name) for name in list(result.failed)[:5])
        raise Error(f"{names} changed or was damaged on the way, and was dropped; fetch again")
    return sum(file["source"][0] for file in result.files.values())


def _bytes_to_copy(wanted: Entries, local: Entries) -> int:
    """Returns the total size of the wanted files that are missing here or differ in modification time."""
    total = 0
    for name, entry in wanted.items():
        if name not in local or local[name]["mtime"] != entry["mtime"]:
            total += entry["size"]
    return total


def shown(name: str) -> str:
    """Returns a file's name in a form that prints on one line."""
    return name if name.isprintable() else repr(name)


def _mode(entry: Entry, local: Entry | None) -> int:
    """Returns the permissions for a downloaded file: those on the head, plus read and write for the owner.

    An unchanged file that is already here keeps its permissions, unless its execute bit differs.
    """
    if local and copier.version(local) == copier.version(entry):
        same_execute_bit = local["mode"] & stat.S_IXUSR == entry["mode"] & stat.S_IXUSR
        if same_execute_bit:
            return local["mode"]
    return (entry["mode"] | stat.S_IRUSR | stat.S_IWUSR) & ~_umask()


def _umask() -> int:
    """Returns this process's umask, which can be read only by setting it."""
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _remove_link(folder: Path, name: str) -> None:
    """Removes a symbolic link that an earlier fetch left at `name`. A path outside `folder` is an error."""
    if not copy_target.is_inside(folder, folder / name):
        raise Error(f"{shown(name)} would land outside {folder}; fetch into an empty folder")
    if (folder / name).is_symlink():
        (folder / name).unlink()


class _OnHead(endpoints.CopySource):
    """A folder on the head as the source of a copy. Files are streamed, to save round trips to the head."""

    def __init__(self, store: Store, root: str) -> None:
        super().__init__(root, store.remote)
        self._store = store

    def describe(self, names: Sequence[str]) -> Entries:
        found: Entries = {}
        for part in _requests(dict.fromkeys(names)):
            found |= super().describe(list(part))
        return found

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for part in _requests(sizes):
            wait = 120 + sum(ends[-1] for ends in part.values()) / SLOWEST_DISK
            listed = {name: times[name] for name in part if name in times}
            found |= self._store.remote(copy_source.digests, wait)(self.root, part, listed)
        return found

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        ranges = list(itertools.chain.from_iterable(batches))
        if isinstance(self._store, SshStore):
            host = self._store.host_of(self.root)
            yield from host.remote(copy_source.read)(self._store.path(self.root), ranges)
            return
        for name, of_file in itertools.groupby(ranges, lambda byte_range: byte_range[0]):
            yield from self._read_file(name, list(of_file))

    def _read_file(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        """Yields consecutive byte ranges of a file, cut from one stream, since Ray's API has no ranges."""
        lengths = [length for _, _, length in ranges]
        _, start, _ = ranges[0]
        pieces = self._store.read(f"{self.root}/{name}", start) if any(lengths) else ()

        buffer = bytearray()
        for piece in pieces:
            if lengths:  # anything after the last range was appended by a running job, and is dropped
                buffer += piece
            while lengths and len(buffer) >= lengths[0]:
                length = lengths.pop(0)
                yield bytes(buffer[:length])
                del buffer[:length]

        for _ in lengths:  # the ranges that are empty, or that the file was too short for
            yield b""


def _requests(values: Mapping[str, T]) -> Iterator[dict[str, T]]:
    """Splits a mapping into parts that each fit in one call to the head, even if sent twice in that call."""
    part: dict[str, T] = {}
    used = 0
    for name, value in values.items():
        part[name] = value
        used += 2 * len(json.dumps({name: value})) + 20
        if used > REQUEST_BYTES:
            yield part
            part = {}
            used = 0
    if part:
        yield part
