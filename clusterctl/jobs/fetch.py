"""Copies a run folder to this machine. A file gets its name only once its checksum agrees with the head's."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from clusterctl import console
from clusterctl.errors import BadInput, Error
from clusterctl.jobs.store import Store, read_json
from clusterctl.node import files
from clusterctl.runner import protocol

Listing = dict[str, list[int]]  # the size and the time of change, by name
CHECKED_AT_ONCE = 200
SLOWEST_DISK = 10e6  # bytes a second, for the deadline of a checksum


def fetch(store: Store, run_id: str, folder: Path, only: Sequence[str] = ()) -> int:
    """Copy the run folder, or the parts of it named in `only`, and return their size."""
    other = files.read_json(folder / protocol.JOB).get("id", run_id) if os.access(folder, os.X_OK) else run_id
    if other != run_id:
        raise BadInput(
            f"{folder} holds the run {other}, which this would mix with {run_id}; choose another folder"
        )
    listing = {name: facts for name, facts in store.call("tree", run_id).items() if not name.startswith(".")}
    if not listing:
        raise Error(
            f"{run_id} has no folder in {store.root}: it never started, or did not come from clusterctl"
        )
    parts = {name.partition("/")[0] for name in listing}
    wanted = {*(part.strip("/") for part in only), protocol.JOB} if only else parts
    if missing := wanted - parts:
        raise BadInput(
            f"--only {missing.pop()}: {run_id} has no such part; it has {', '.join(sorted(parts))}"
        )
    return copy(store, run_id, folder, {k: v for k, v in listing.items() if k.partition("/")[0] in wanted})


def best(store: Store, run_id: str, folder: Path) -> int:
    """Copy the checkpoint that ranks first by the job's [checkpoint] score and order."""
    root = f"{run_id}/{protocol.CHECKPOINTS}/best"
    scores = {
        name: found
        for name, found in store.call("documents", root, name="score.json").items()
        if "." not in name
    }
    if not scores:
        raise Error(
            f"{run_id} has kept no best checkpoint; that needs checkpoint.keep of 1 or more in the job"
        )
    sign = 1 if read_json(store, f"{run_id}/{protocol.JOB}")["job"]["checkpoint"]["order"] == "max" else -1
    name = max(scores, key=lambda name: (sign * scores[name]["score"], scores[name]["step"]))
    console.say(f"The best is step {scores[name]['step']}, with a score of {scores[name]['score']:.4g}")
    return copy(store, f"{root}/{name}", folder, store.call("tree", f"{root}/{name}"))


def copy(store: Store, source: str, folder: Path, listing: Listing) -> int:
    """Copy those files of `listing`, a `tree` of `source`, that `folder` lacks."""
    try:
        lacking = {name: facts for name, facts in sorted(listing.items()) if not _has(folder, name, facts)}
        with console.bytes_bar(f"Copying {source}", sum(size for size, _ in lacking.values())) as advance:
            for name, facts in lacking.items():
                _download(store, f"{source}/{name}", _part(folder / name, facts), facts[0], advance)
        names = list(lacking)
        for start in range(0, len(names), CHECKED_AT_ONCE):
            _accept(
                store,
                source,
                folder,
                {name: lacking[name] for name in names[start : start + CHECKED_AT_ONCE]},
            )
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename or folder}: {error.strerror}; choose another folder"
        ) from None
    return sum(size for size, _ in listing.values())


def _has(folder: Path, name: str, facts: list[int]) -> bool:
    target = folder / name
    if not target.resolve().is_relative_to(folder.resolve()):
        raise Error(f"{name} would land outside {folder}; fetch into an empty folder")
    return target.is_file() and [target.stat().st_size, target.stat().st_mtime_ns] == facts


def _part(target: Path, facts: list[int]) -> Path:
    """Named after the source's size and time, so that only a part of the same file is continued."""
    return target.with_name(f".{target.name}.{facts[0]}-{facts[1]}.part")


def _download(store: Store, source: str, part: Path, size: int, advance: Callable[[int], None]) -> None:
    part.parent.mkdir(parents=True, exist_ok=True)
    with part.open("ab") as file:
        advance(file.tell())
        for piece in store.read(source, file.tell()) if file.tell() < size else ():
            advance(file.write(piece[: size - file.tell()]))  # a running job may have added to it


def _accept(store: Store, source: str, folder: Path, listing: Listing) -> None:
    sizes = {name: size for name, (size, _) in listing.items()}
    sums = store.call("checksums", source, sizes=sizes, wait=120 + sum(sizes.values()) / SLOWEST_DISK)
    wrong = []
    for name, facts in listing.items():
        part = _part(folder / name, facts)
        if files.checksum(part, facts[0]) == sums[name]:
            os.utime(part, ns=(facts[1], facts[1]))
            part.replace(folder / name)
        else:
            part.unlink()
            wrong.append(name)
    if wrong:
        raise Error(f"{', '.join(wrong[:5])} changed or was damaged on the way, and was dropped; fetch again")
