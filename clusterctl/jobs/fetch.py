"""Copies a run folder to this machine."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from clusterctl import console
from clusterctl.errors import BadInput, Error
from clusterctl.jobs.store import Store
from clusterctl.node.files import read_json
from clusterctl.runner import protocol


def fetch(store: Store, run_id: str, folder: Path, only: Sequence[str] = ()) -> int:
    """Copy the run folder, or the parts of it named in `only`, and return their size."""
    other = read_json(folder / protocol.JOB).get("id", run_id)
    if other != run_id:
        raise BadInput(
            f"{folder} holds the run {other}, which this would mix with {run_id}; choose another folder"
        )
    listing = {name: facts for name, facts in store.call("tree", run_id).items() if not name.startswith(".")}
    parts = {name.partition("/")[0] for name in listing}
    only = [part.strip("/") for part in only]
    if not listing:
        raise Error(
            f"{run_id} has no folder in {store.root}: it never started, or did not come from clusterctl"
        )
    if missing := set(only) - parts:
        raise BadInput(
            f"--only {missing.pop()}: {run_id} has no such part; it has {', '.join(sorted(parts))}"
        )
    wanted = {*only, protocol.JOB} if only else parts
    return copy(
        store,
        run_id,
        folder,
        {name: facts for name, facts in listing.items() if name.partition("/")[0] in wanted},
    )


def copy(store: Store, source: str, folder: Path, listing: dict[str, list[int]]) -> int:
    """Copy those files of `listing`, a `tree` of `source`, that `folder` lacks."""
    total = sum(size for size, _ in listing.values())
    try:
        with console.bytes_bar(f"Copying {source}", total) as advance:
            for name, (size, changed) in sorted(listing.items()):
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    raise Error(f"{source}/{name} would land outside {folder}; fetch into an empty folder")
                _copy_file(store, f"{source}/{name}", folder / name, size, changed, advance)
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename or folder}: {error.strerror}; choose another folder"
        ) from None
    return total


def _copy_file(
    store: Store, source: str, target: Path, size: int, changed: int, advance: Callable[[int], None]
) -> None:
    """The file gets its name only when it is whole. A part is continued if its source has not changed."""
    if target.is_file() and (target.stat().st_size, target.stat().st_mtime_ns) == (size, changed):
        return advance(size)
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".{target.name}.{size}-{changed}.part")
    with part.open("ab") as file:
        advance(file.tell())
        for piece in store.read(source, file.tell()):
            advance(file.write(piece))
    if part.stat().st_size < size:
        part.unlink()
        raise Error(f"{source} changed while it was copied; fetch again")
    os.utime(part, ns=(changed, changed))
    part.replace(target)
