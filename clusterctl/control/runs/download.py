"""Copies a folder from the head to this machine, by the copier."""

import itertools
import json
import os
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

REQUEST_BYTES = 80_000  # without SSH, a call travels as one argument of a command
SLOWEST_DISK = 10e6  # bytes a second, for the deadline of a checksum


def download(store: Store, source: str, folder: Path, entries: Entries) -> int:
    """Make `folder` hold the `entries` of `source`, and return the size of their files."""
    target = endpoints.CopyTarget(folder.absolute())
    regular = copier.of_kind(entries, "file")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in [name for name, entry in entries.items() if entry["kind"] in ("file", "folder")]:
            _remove_link(folder, name)
        held = target.look(regular)
        wanted = {name: entry | {"mode": _mode(entry, held.get(name))} for name, entry in regular.items()}
        lacking = [
            one for name, one in wanted.items() if name not in held or held[name]["mtime"] != one["mtime"]
        ]
        with console.bytes_bar(f"Copying {source}", sum(entry["size"] for entry in lacking)) as advance:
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
        names = ", ".join(map(shown, [*result.failed][:5]))
        raise Error(f"{names} changed or was damaged on the way, and was dropped; fetch again")
    return sum(file["source"][0] for file in result.files.values())


def shown(name: str) -> str:
    """Returns a file's name in a form that prints on one line."""
    return name if name.isprintable() else repr(name)


def _mode(entry: Entry, held: Entry | None) -> int:
    """The owner gets write access. An unchanged file keeps its mode here, unless its execute bit differs."""
    if held and copier.version(held) == copier.version(entry) and not (held["mode"] ^ entry["mode"]) & 0o100:
        return held["mode"]
    return (entry["mode"] | 0o600) & ~_umask()


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _remove_link(folder: Path, name: str) -> None:
    """Removes a link from an earlier fetch, but refuses one that leads outside."""
    if not copy_target.is_inside(folder, folder / name):
        raise Error(f"{shown(name)} would land outside {folder}; fetch into an empty folder")
    if (folder / name).is_symlink():
        (folder / name).unlink()


class _OnHead(endpoints.CopySource):
    """A folder in a store. Its files come as streams, so that a distant head costs no round trips."""

    def __init__(self, store: Store, root: str) -> None:
        super().__init__(root, store.remote)
        self._store = store

    def describe(self, names: Sequence[str]) -> Entries:
        found: Entries = {}
        for part in _requests(dict.fromkeys(names)):
            found |= super().describe([*part])
        return found

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for part in _requests(sizes):
            wait = 120 + sum(ends[-1] for ends in part.values()) / SLOWEST_DISK
            listed = {name: times[name] for name in part if name in times}
            found |= self._store.remote(copy_source.digests, wait)(self.root, part, listed)
        return found

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        ranges = [one for batch in batches for one in batch]
        if isinstance(self._store, SshStore):
            host = self._store.host_of(self.root)
            yield from host.remote(copy_source.read)(self._store.path(self.root), ranges)
            return
        for name, of_file in itertools.groupby(ranges, lambda one: one[0]):
            yield from self._read_file(name, list(of_file))

    def _read_file(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        """Ray's API serves a file only as a whole, so the ranges are cut from one stream."""
        lengths = [length for _, _, length in ranges]
        buffer = bytearray()
        for piece in self._store.read(f"{self.root}/{name}", ranges[0][1]) if any(lengths) else ():
            buffer += piece if lengths else b""  # a running job may have added to it
            while lengths and len(buffer) >= lengths[0]:
                yield bytes(buffer[: lengths[0]])
                del buffer[: lengths.pop(0)]
        yield from (b"" for _ in lengths)


def _requests(values: Mapping[str, T]) -> Iterator[dict[str, T]]:
    """Splits the values into parts that fit a call, in which each name may come twice."""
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
