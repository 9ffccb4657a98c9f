"""Copies files between any two machines, sending only what the target lacks.

Each file is verified by SHA-256 and synced to disk, and an interrupted copy is resumed. The copier itself can
run on any machine, and reaches the two sides through the classes of endpoints.py.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, TypedDict

from .. import Refusal
from . import copy_source, copy_target
from .copy_target import CONFLICT, DAMAGED, FileRequest, Outcome, Version
from .endpoints import CopySource, CopyTarget, Entries, Files
from .listing import Entry

BATCH_BYTES = 4 << 20  # the most that one call sends
BATCH_FILES = 200
TRIES = 3  # a power cut may have damaged a partial file, and the source may change meanwhile
CHECK_BYTES = 1 << 20  # `follow` checks a file in full each time that it passes a multiple of this
VANISHED = "is gone from its source"


class Copied(TypedDict):
    """The record of one copied file: its size and modification time on both sides, and its digest."""

    source: Version  # of the original, which may have grown since
    target: Version
    sha256: str | None  # None if the file was not read in full


class CopyResult:
    """The outcome of a copy: which files the target now has, which were changed, and which failed."""

    def __init__(self) -> None:
        self.files: dict[str, Copied] = {}  # all that the target now holds, sent or not
        self.changed: list[str] = []  # the files whose content or mode differed
        self.failed: dict[str, str] = {}  # VANISHED, CONFLICT or DAMAGED
        self.lacking: dict[str, int] = {}  # if nothing was to be sent: the bytes that each file needs

    def require(self, but: Sequence[str] = ()) -> CopyResult:
        """Returns this result, or raises Refusal if a file failed for a reason not listed in `but`."""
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
    """Copies `entries`, or all of the source, to the target. Files that are already there are not sent.

    A file with the source's size, time and mode counts as equal, unless `verify` is set. An entry with a
    `sha256` must have that content. With `expect`, a file on the target is replaced only if it still has the
    size and time given there.

    Without `send`, only times and modes are corrected. With `check`, nothing is changed. `advance` is called
    with the number of bytes in each batch that is sent, and may raise to end the copy.
    """
    if entries is None:
        entries = source.entries()
    job = _Copy(source, target, expect, send=send and not check, check=check, advance=advance)
    folders = {name: entry["mode"] for name, entry in of_kind(entries, "folder").items()}
    if folders and job.send:
        target.remote(copy_target.make_folders)(target.root, folders)

    job.copy_files(of_kind(entries, "file"), verify)

    links = {name: job.request(name, entry) for name, entry in of_kind(entries, "link").items()}
    if links and job.send:  # links come last, so that nothing is written through one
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
    """Updates the target's copies of files that keep growing, such as logs, by appending the new bytes.

    The old part of a large file is compared only by samples, so that little is read. The target's file then
    gets a modification time one nanosecond too early, so that the next `copy` compares all of it. A file that
    the source does not have is skipped.
    """
    entries = source.describe(names)
    held = target.look(names)
    job = _Copy(source, target, expect)

    rest = {}
    for name, entry in entries.items():
        if not job.append(name, entry, held.get(name)):
            rest[name] = entry
    job.copy_files(rest, verify=False)
    return job.result


def of_kind(entries: Entries, kind: str) -> Entries:
    """Returns the entries of one kind: "file", "folder", "link" or "omitted"."""
    return {name: entry for name, entry in entries.items() if entry["kind"] == kind}


def version(entry: Entry) -> Version:
    """Returns a file's size and modification time, which together stand for its version."""
    return [entry["size"], entry["mtime"]]


@dataclass
class _Copy:
    """One copy in progress. The fields are the arguments of `copy`, and `result` collects the outcomes."""

    source: CopySource
    target: CopyTarget
    expect: Mapping[str, Version] | None
    send: bool = True
    check: bool = False
    advance: Callable[[int], object] | None = None
    result: CopyResult = field(default_factory=CopyResult)

    def request(self, name: str, entry: Entry) -> FileRequest:
        """Turns a source's entry into a request for the target, with the version that it may replace."""
        if self.expect is None:
            return dict(entry)
        return {**entry, "replaces": list(self.expect.get(name) or [])}

    def copy_files(self, entries: Entries, verify: bool) -> None:
        """Copies regular files. A file that is damaged or changes in transit gets up to TRIES attempts."""
        for attempt in range(1, TRIES + 1):
            if entries:
                self._attempt(entries, verify, is_first=attempt == 1)
            again = [name for name in entries if self.result.failed.get(name) == DAMAGED]
            if not again or attempt == TRIES:
                return

            now = self.source.describe(again)
            self.result.failed.update({name: VANISHED for name in again if name not in now})
            entries = {name: _renewed(entries[name], entry) for name, entry in now.items()}

    def _attempt(self, entries: Entries, verify: bool, is_first: bool) -> None:
        """Makes one pass over the files: skips those that look equal, and compares and sends the others."""
        held = self.target.look(entries)
        to_compare = {}
        for name, entry in entries.items():
            self.result.failed.pop(name, None)
            if not verify and name in held and _looks_equal(held[name], entry):
                self.result.files[name] = Copied(source=version(entry), target=version(entry), sha256=None)
            else:
                to_compare[name] = entry
        if not to_compare:
            return

        requests = self._requests(to_compare, held, is_first)
        offsets = self._prepare(requests, held)
        if self.send:
            self._transfer(requests, offsets)
        else:
            self.result.changed += offsets
            self.result.lacking.update({name: requests[name]["size"] - had for name, had in offsets.items()})

    def _prepare(self, requests: dict[str, FileRequest], held: Entries) -> dict[str, int]:
        """Has the target check what it already holds. Returns the offset from which to send each differing
        file.
        """
        outcomes = self.target.remote(copy_target.prepare)(self.target.root, requests, self.check)
        for name, outcome in outcomes.items():
            if "offset" not in outcome:
                other_mode = name in held and held[name]["mode"] != requests[name]["mode"]
                self._record(name, requests[name], outcome, changed=other_mode)
        return {name: outcome["offset"] for name, outcome in outcomes.items() if "offset" in outcome}

    def _transfer(self, requests: dict[str, FileRequest], offsets: dict[str, int]) -> None:
        """Sends each file from its offset to its end, in batches, and records the outcomes."""
        if not offsets:
            return

        batches = list(_batches(requests, offsets))
        with closing(self.target.receive(self.source, batches)) as progress:
            for size, ended in progress:
                for name, outcome in ended.items():
                    self._record(name, requests[name], outcome, changed=True)
                if self.advance:
                    self.advance(size)

    def _requests(self, entries: Entries, held: Entries, is_first: bool) -> dict[str, FileRequest]:
        """Builds the request for each file, with its digest and the digest of the prefix that the target has.

        On the first attempt, a file that has changed since the caller listed it is marked as damaged, so that
        it is listed again. Otherwise a longer replacement would be cut at the old size. A file that changes a
        second time is assumed to be growing.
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
        requests = {}
        for name, entry in entries.items():  # files arrive in this order
            if name in sums:
                requests[name] = {"sha256": sums[name][-1], **self.request(name, entry)}
        for name in requests.keys() & held.keys():
            requests[name]["prefix"] = [sizes[name][0], sums[name][0]]
        return requests

    def _record(self, name: str, request: FileRequest, outcome: Outcome, changed: bool) -> None:
        """Adds the target's outcome for one file to the result of the copy."""
        if "failed" in outcome:
            self.result.failed[name] = outcome["failed"]
            return
        self.result.failed.pop(name, None)
        self.result.files[name] = Copied(
            source=version(request), target=outcome["version"], sha256=request.get("sha256")
        )
        if changed:
            self.result.changed.append(name)

    def append(self, name: str, entry: Entry, held: Entry | None) -> bool:
        """Tries to update a growing file by appending its new bytes. `held` is the target's entry for the
        file.

        Returns True if the target's file is now up to date, or False if it needs a fully checked copy.
        """
        if not held or held["size"] < CHECK_BYTES:
            return False
        if held["size"] // CHECK_BYTES != entry["size"] // CHECK_BYTES:  # a full check is due
            return False

        request = {"replaces": version(held), **self.request(name, entry), "mtime": entry["mtime"] - 1}
        if version(held) == version(request):
            self._record(name, entry, {"version": version(held)}, changed=False)
            return True
        if held["size"] >= entry["size"] or request["replaces"] != version(held):
            return False

        read_appended = self.source.remote(copy_source.appended)
        items = list(read_appended(self.source.root, name, held["size"], entry["size"]))
        if not items:
            return False
        seal, data = items
        if held["size"] + len(data) != entry["size"]:
            return False

        request["seal"] = seal.decode()
        new_version = self.target.remote(copy_target.append)(self.target.root, name, request, data)
        if not new_version:
            return False
        self._record(name, entry, {"version": new_version}, changed=True)
        return True


def _looks_equal(one: Entry, other: Entry) -> bool:
    return version(one) == version(other) and one["mode"] == other["mode"]


def _renewed(entry: Entry, now: Entry) -> Entry:
    """Returns a file's entry for a retry: with its current size and time, unless a `sha256` fixes its
    content.
    """
    if "sha256" in entry:
        return entry
    return {**entry, "size": now["size"], "mtime": now["mtime"]}


def _batches(requests: dict[str, FileRequest], offsets: dict[str, int]) -> Iterator[list[FileRequest]]:
    """Yields the pieces of files to send, in batches. Large files are split; small ones share a batch."""
    batch: list[FileRequest] = []
    room = BATCH_BYTES
    for name, offset in offsets.items():
        ended = False
        while not ended:
            length = min(room, requests[name]["size"] - offset)
            batch.append({**requests[name], "name": name, "offset": offset, "length": length})
            offset += length
            room -= length
            ended = offset == requests[name]["size"]
            if not room or len(batch) == BATCH_FILES:
                yield batch
                batch = []
                room = BATCH_BYTES
    if batch:
        yield batch
