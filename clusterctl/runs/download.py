"""Copies a folder from the head. A file gets its name only once its checksum agrees with the head's."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from clusterctl import console
from clusterctl.errors import BadInput, Error
from clusterctl.node import files
from clusterctl.node.listing import Entry
from clusterctl.runs.store import Store

Entries = dict[str, Entry]  # as node/listing.py describes them

CHECKED_AT_ONCE = 200  # files in one call for checksums, if each name takes 250 bytes
REQUEST_BYTES = 250 * CHECKED_AT_ONCE  # without SSH, the names travel as one argument of a command
NAME_BYTES = 200  # a longer name leaves no room for the ending of its partial file
SLOWEST_DISK = 10e6  # bytes a second, for the deadline of a checksum


def download(store: Store, source: str, folder: Path, entries: Entries) -> int:
    """Make `folder` hold the `entries` of `source`, and return the size of their files."""
    regular = _of_kind(entries, "file")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, entry in entries.items():
            _make_room(folder, name, entry)
        lacking = {name: entry for name, entry in regular.items() if not _is_current(folder / name, entry)}
        with console.bytes_bar(f"Copying {source}", _size(lacking)) as advance:
            for name, entry in lacking.items():
                _receive(store, f"{source}/{name}", _part(folder / name, entry), entry["size"], advance)
        wrong = [name for batch in _batches(lacking) for name in _verify(store, source, folder, batch)]
        for name in regular.keys() - {*wrong}:
            if (folder / name).stat().st_mode & 0o100 != regular[name]["mode"] & 0o100:
                (folder / name).chmod(_mode(regular[name]) & ~_umask())
        # Links come last, so that nothing is written through one.
        for name, entry in _of_kind(entries, "link").items():
            _check_inside(folder, Path(name).parent)
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(entry["link"])
    except OSError as error:
        path = error.filename2 or error.filename or folder
        raise BadInput(f"cannot write {shown(str(path))}: {error.strerror}; choose another folder") from None
    if wrong:
        names = ", ".join(map(shown, wrong[:5]))
        raise Error(f"{names} changed or was damaged on the way, and was dropped; fetch again")
    return _size(regular)


def shown(name: str) -> str:
    """Returns a file's name in a form that prints on one line."""
    return name if name.isprintable() else repr(name)


def _of_kind(entries: Entries, kind: str) -> Entries:
    return {name: entry for name, entry in entries.items() if entry["kind"] == kind}


def _size(regular: Entries) -> int:
    return sum(entry["size"] for entry in regular.values())


def _mode(entry: Entry) -> int:
    """Returns the entry's mode with write access for the owner, which a second fetch needs."""
    return entry["mode"] | (0o700 if entry["kind"] == "folder" else 0o600)


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _check_inside(folder: Path, name: str | Path) -> None:
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise Error(f"{shown(str(name))} would land outside {folder}; fetch into an empty folder")


def _make_room(folder: Path, name: str, entry: Entry) -> None:
    """Make the entry's folder. Replace a link from an earlier fetch, but refuse one that leads outside."""
    if entry["kind"] in ("file", "folder"):
        _check_inside(folder, name)
        target = folder / name
        if target.is_symlink():
            target.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)
        if entry["kind"] == "folder":
            target.mkdir(_mode(entry), exist_ok=True)


def _is_current(target: Path, entry: Entry) -> bool:
    facts = target.stat() if target.is_file() else None
    return facts is not None and (facts.st_size, facts.st_mtime_ns) == (entry["size"], entry["mtime"])


def _part(target: Path, entry: Entry) -> Path:
    """Returns the partial file. Its name has the source's size and time, so a changed source starts over."""
    raw = os.fsencode(target.name)
    name = target.name if len(raw) <= NAME_BYTES else hashlib.sha256(raw).hexdigest()
    return target.with_name(f".{name}.{entry['size']}-{entry['mtime']}.part")


def _receive(store: Store, source: str, part: Path, size: int, advance: Callable[[int], None]) -> None:
    with open(part, "ab", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
        advance(file.tell())
        for piece in store.read(source, file.tell()) if file.tell() < size else ():
            advance(file.write(piece[: size - file.tell()]))  # a running job may have added to it


def _batches(regular: Entries) -> Iterator[Entries]:
    batch: Entries = {}
    used = 0
    for name, entry in regular.items():
        batch[name] = entry
        used += len(json.dumps({name: entry["size"]}))
        if used > REQUEST_BYTES:
            yield batch
            batch, used = {}, 0
    if batch:
        yield batch


def _verify(store: Store, source: str, folder: Path, batch: Entries) -> list[str]:
    """Give each partial file its name, or drop it. Returns the names of those that were dropped."""
    sizes = {name: entry["size"] for name, entry in batch.items()}
    sums = store.remote(files.checksums, wait=120 + _size(batch) / SLOWEST_DISK)(source, sizes)
    wrong = []
    for name, entry in batch.items():
        part = _part(folder / name, entry)
        if part.stat().st_size == entry["size"] and files.checksum(part, entry["size"]) == sums[name]:
            part.chmod(_mode(entry) & ~_umask())
            os.utime(part, ns=(entry["mtime"], entry["mtime"]))
            part.replace(folder / name)
        else:
            part.unlink()
            wrong.append(name)
    return wrong
