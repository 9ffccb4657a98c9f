"""Copies files between any two machines: checked by SHA-256, synced to disk, resumed, and only what is new.

The copier runs anywhere. It calls copy_source.py on one side and copy_target.py on the other, each through a
`Remote`: a function that binds a function of this package to a machine, as `Host.remote` does.
"""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import GeneratorType
from typing import Any, Callable, Dict, Generator, Tuple, TypedDict

from .. import Refusal
from . import copy_source, copy_target, listing
from .copy_source import Range
from .copy_target import CONFLICT, DAMAGED, Order, Outcome, Version
from .listing import Entry

Remote = Callable[[Callable[..., Any]], Callable[..., Any]]
Entries = Dict[str, Entry]  # as listing.py describes them
Progress = Generator[Tuple[int, Dict[str, Outcome]], None, None]

BATCH_BYTES, BATCH_FILES = 4 << 20, 200  # in one call
TRIES = 3  # a power cut may have damaged a partial file, and the source may change meanwhile
CHECK_BYTES = 1 << 20  # `follow` checks a file in full each time that it passes a multiple of this
VANISHED = "is gone from its source"


def here(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `Remote` of this machine."""
    return function


def collected(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, and lists what it yields. This is for a `Remote` that cannot stream, such as Ray."""
    result = function(*args)
    return list(result) if isinstance(result, GeneratorType) else result


class CopySource:
    """The files below `root`. With `ahead`, that many reads are under way at once, each in a thread."""

    def __init__(self, root: str | Path, remote: Remote = here, ahead: int = 0) -> None:
        self.root = str(root)
        self.remote = remote
        self._ahead = ahead

    def entries(self, only: Sequence[str] = ()) -> Entries:
        """Lists the files, folders and links, or those below the top-level names in `only`."""
        found = self.remote(listing.entries)(self.root, list(only))
        return {
            name: entry for name, entry in found.items() if not copy_target.PART.fullmatch(Path(name).name)
        }

    def describe(self, names: Sequence[str]) -> Entries:
        """Returns the entries of those names that are files."""
        return self.remote(copy_source.describe)(self.root, list(names))

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        return self.remote(copy_source.digests)(self.root, sizes, times)

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        """Yields one item for each range."""
        if not self._ahead:
            for batch in batches:
                yield from self._read(batch)
            return
        with ThreadPoolExecutor(self._ahead) as pool:
            asked: deque[Future[list[bytes]]] = deque()
            for batch in batches:
                asked.append(pool.submit(self._read, batch))
                if len(asked) > self._ahead:
                    yield from asked.popleft().result()
            while asked:
                yield from asked.popleft().result()

    def _read(self, batch: list[Range]) -> list[bytes]:
        return list(self.remote(copy_source.read)(self.root, batch))


class Files(CopySource):
    """Files on this machine, each under a name of the caller's choice."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        super().__init__("/")
        self.paths = {name: str(path.absolute()) for name, path in paths.items()}

    def entries(self, only: Sequence[str] = ()) -> Entries:
        return self.describe([name for name in self.paths if not only or name.partition("/")[0] in only])

    def describe(self, names: Sequence[str]) -> Entries:
        found = super().describe([self.paths[name] for name in names])
        return {name: found[self.paths[name]] for name in names if self.paths[name] in found}

    def digests(self, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
        found = {}
        for name, ends in sizes.items():
            path = self.paths[name]
            sums = super().digests({path: ends}, {path: times[name]} if name in times else {})
            if sums:
                found[name] = sums[path]
        return found

    def _read(self, batch: list[Range]) -> list[bytes]:
        return super()._read([(self.paths[name], offset, length) for name, offset, length in batch])


class CopyTarget:
    """The folder `root`. With `follow_links`, a link to a file with the right content is left as it is."""

    def __init__(self, root: str | Path, remote: Remote = here, follow_links: bool = False) -> None:
        self.root = str(root)
        self.remote = remote
        self._follow_links = follow_links

    def look(self, names: Iterable[str]) -> Entries:
        return self.remote(copy_target.look)(self.root, list(names), self._follow_links)

    def receive(self, source: CopySource, batches: list[list[Order]]) -> Progress:
        """Yields for each batch the bytes that were carried, and the files that have ended."""
        with closing(source.read([ranges(batch) for batch in batches])) as items:
            for batch in batches:
                read = [next(items) for _ in batch]
                pieces = [{**piece, "read": len(data)} for piece, data in zip(batch, read)]
                yield sum(map(len, read)), self.remote(copy_target.write)(self.root, pieces, b"".join(read))
            next(items, None)  # a stream that is left early would end its session


def ranges(pieces: list[Order]) -> list[Range]:
    return [(piece["name"], piece["offset"], piece["length"]) for piece in pieces]


class Copied(TypedDict):
    source: Version  # of the original, which may have grown since
    target: Version
    sha256: str | None  # None if the file was not read in full


class CopyResult:
    def __init__(self) -> None:
        self.files: dict[str, Copied] = {}  # all that the target now holds, sent or not
        self.changed: list[str] = []  # the files whose content or mode was another
        self.failed: dict[str, str] = {}  # VANISHED, CONFLICT or DAMAGED
        self.lacking: dict[str, int] = {}  # if nothing was to be sent: the bytes that each file needs

    def require(self, but: Sequence[str] = ()) -> CopyResult:
        """Refuses a copy in which a file failed, unless for one of the reasons in `but`."""
        for name, reason in self.failed.items():
            if reason not in but:
                raise Refusal(f"{name or 'the file'} {reason}")
        return self


def copy(
    source: CopySource,
    target: CopyTarget,
    entries: Entries | None = None,
    *,
    expect: Mapping[str, Version] | None = None,
    verify: bool = False,
    send: bool = True,
    check: bool = False,
    advance: Callable[[int], object] | None = None,
) -> CopyResult:
    """Makes the target hold `entries`, or all of the source. An entry with a `sha256` must have that content.

    A file with the source's size, time and mode counts as equal, unless `verify` is set.
    With `expect`, a file on the target is replaced only while it is the version given there.
    Without `send`, only times and modes are mended; with `check`, nothing is changed.
    `advance` is told of the bytes that are sent, and may raise to end the copy.
    """
    entries = source.entries() if entries is None else entries
    job = _Copy(source, target, expect, send and not check, check, advance)
    folders = {name: entry["mode"] for name, entry in of_kind(entries, "folder").items()}
    if folders and job.send:
        target.remote(copy_target.make_folders)(target.root, folders)
    job.copy_files(of_kind(entries, "file"), verify)
    links = {name: job.order(name, entry) for name, entry in of_kind(entries, "link").items()}
    if links and job.send:  # they come last, so that nothing is written through one
        conflicts = target.remote(copy_target.make_links)(target.root, links)
        job.result.failed.update(dict.fromkeys(conflicts, CONFLICT))
    return job.result


def copy_file(source: Path, target: Path) -> None:
    """Copies one file within this machine."""
    result = copy(Files({target.name: source}), CopyTarget(target.parent)).require(but=[VANISHED])
    if target.name not in result.files:
        raise FileNotFoundError(errno.ENOENT, VANISHED, str(source))


def follow(
    source: CopySource,
    target: CopyTarget,
    names: Sequence[str],
    *,
    expect: Mapping[str, Version] | None = None,
) -> CopyResult:
    """Like `copy`, for files that grow all the time: new bytes are added in place, and little is read.

    What a large file had before is compared by samples. It is then stamped a nanosecond too early, so that
    the next `copy` compares all of it. A file that is not there is left out.
    """
    entries = source.describe(names)
    held = target.look(names)
    job = _Copy(source, target, expect)
    rest = {name: entry for name, entry in entries.items() if not job.append(name, entry, held.get(name))}
    job.copy_files(rest, verify=False)
    return job.result


def of_kind(entries: Entries, kind: str) -> Entries:
    return {name: entry for name, entry in entries.items() if entry["kind"] == kind}


def version(entry: Entry) -> Version:
    return [entry["size"], entry["mtime"]]


@dataclass
class _Copy:
    source: CopySource
    target: CopyTarget
    expect: Mapping[str, Version] | None
    send: bool = True
    check: bool = False
    advance: Callable[[int], object] | None = None
    result: CopyResult = field(default_factory=CopyResult)

    def order(self, name: str, entry: Entry) -> Order:
        if self.expect is None:
            return dict(entry)
        return {**entry, "replaces": list(self.expect.get(name) or [])}

    def copy_files(self, entries: Entries, verify: bool) -> None:
        for attempt in range(1, TRIES + 1):
            if entries:
                self._try(entries, verify, is_first=attempt == 1)
            again = [name for name in entries if self.result.failed.get(name) == DAMAGED]
            if not again or attempt == TRIES:
                return
            now = self.source.describe(again)
            self.result.failed.update({name: VANISHED for name in again if name not in now})
            entries = {name: _renewed(entries[name], entry) for name, entry in now.items()}

    def _try(self, entries: Entries, verify: bool, is_first: bool) -> None:
        held = self.target.look(entries)
        unsure = {}
        for name, entry in entries.items():
            self.result.failed.pop(name, None)
            if not verify and name in held and _looks_equal(held[name], entry):
                self.result.files[name] = Copied(source=version(entry), target=version(entry), sha256=None)
            else:
                unsure[name] = entry
        if not unsure:
            return
        orders = self._orders(unsure, held, is_first)
        offsets = self._prepare(orders, held)
        if self.send:
            self._carry(orders, offsets)
        else:
            self.result.changed += offsets
            self.result.lacking.update({name: orders[name]["size"] - had for name, had in offsets.items()})

    def _prepare(self, orders: dict[str, Order], held: Entries) -> dict[str, int]:
        """Returns the offset from which each file that differs is to be sent."""
        outcomes = self.target.remote(copy_target.prepare)(self.target.root, orders, self.check)
        for name, outcome in outcomes.items():
            if "offset" not in outcome:
                other_mode = name in held and held[name]["mode"] != orders[name]["mode"]
                self._note(name, orders[name], outcome, changed=other_mode)
        return {name: outcome["offset"] for name, outcome in outcomes.items() if "offset" in outcome}

    def _carry(self, orders: dict[str, Order], offsets: dict[str, int]) -> None:
        if not offsets:
            return
        with closing(self.target.receive(self.source, list(_batches(orders, offsets)))) as progress:
            for size, ended in progress:
                for name, outcome in ended.items():
                    self._note(name, orders[name], outcome, changed=True)
                if self.advance:
                    self.advance(size)

    def _orders(self, entries: Entries, held: Entries, is_first: bool) -> dict[str, Order]:
        """Adds each file's digest, and that of as much of it as the target has.

        A file that has changed since the caller listed it is listed anew, or a longer successor would be cut
        at the old size. One that changes again is taken to be growing.
        """
        sizes = {name: [entry["size"]] for name, entry in entries.items()}
        for name in entries.keys() & held.keys():
            if 0 < held[name]["size"] < entries[name]["size"]:
                sizes[name].insert(0, held[name]["size"])
        sums = {name: [entry["sha256"]] for name, entry in entries.items() if "sha256" in entry}
        unknown = {name: ends for name, ends in sizes.items() if len(ends) != len(sums.get(name, ()))}
        if unknown:
            sums = {name: found for name, found in sums.items() if name not in unknown}
            times = {name: entries[name]["mtime"] for name in unknown if "sha256" not in entries[name]}
            sums.update(self.source.digests(unknown, times if is_first else {}))
        self.result.failed.update({name: DAMAGED for name in entries if name not in sums})
        readable = [name for name in entries if name in sums]  # files arrive in this order
        orders = {name: {"sha256": sums[name][-1], **self.order(name, entries[name])} for name in readable}
        for name in orders.keys() & held.keys():
            orders[name]["prefix"] = [sizes[name][0], sums[name][0]]
        return orders

    def _note(self, name: str, order: Order, outcome: Outcome, changed: bool) -> None:
        if "failed" in outcome:
            self.result.failed[name] = outcome["failed"]
            return
        self.result.failed.pop(name, None)
        self.result.files[name] = Copied(
            source=version(order), target=outcome["version"], sha256=order.get("sha256")
        )
        if changed:
            self.result.changed.append(name)

    def append(self, name: str, entry: Entry, held: Entry | None) -> bool:
        """Returns whether the target's file is up to date, without a full check."""
        if (
            not held
            or held["size"] < CHECK_BYTES
            or held["size"] // CHECK_BYTES != entry["size"] // CHECK_BYTES
        ):
            return False
        order = {"replaces": version(held), **self.order(name, entry), "mtime": entry["mtime"] - 1}
        if version(held) == version(order):
            self._note(name, entry, {"version": version(held)}, changed=False)
            return True
        if held["size"] >= entry["size"] or order["replaces"] != version(held):
            return False
        items = list(
            self.source.remote(copy_source.appended)(self.source.root, name, held["size"], entry["size"])
        )
        if not items or held["size"] + len(items[1]) != entry["size"]:
            return False
        order["seal"] = items[0].decode()
        now = self.target.remote(copy_target.append)(self.target.root, name, order, items[1])
        if now:
            self._note(name, entry, {"version": now}, changed=True)
        return bool(now)


def _looks_equal(one: Entry, other: Entry) -> bool:
    return version(one) == version(other) and one["mode"] == other["mode"]


def _renewed(entry: Entry, now: Entry) -> Entry:
    """Returns the entry for another try, for which the file may have changed unless its content is given."""
    return entry if "sha256" in entry else {**entry, "size": now["size"], "mtime": now["mtime"]}


def _batches(orders: dict[str, Order], offsets: dict[str, int]) -> Iterator[list[Order]]:
    """Yields the pieces that are to be sent. A large file is split, and small files share a batch."""
    batch: list[Order] = []
    room = BATCH_BYTES
    for name, offset in offsets.items():
        ended = False
        while not ended:
            length = min(room, orders[name]["size"] - offset)
            batch.append({**orders[name], "name": name, "offset": offset, "length": length})
            offset = offset + length
            room = room - length
            ended = offset == orders[name]["size"]
            if not room or len(batch) == BATCH_FILES:
                yield batch
                batch = []
                room = BATCH_BYTES
    if batch:
        yield batch
