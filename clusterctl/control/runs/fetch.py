"""Chooses which files of a run folder `fetch` copies, and reports the files that it leaves out."""

import re
from collections.abc import Sequence
from pathlib import Path

from clusterctl.common.runfolder import protocol, working_copies
from clusterctl.control import console
from clusterctl.control.runs.download import download, shown
from clusterctl.control.runs.fetch_folder import claimed, top
from clusterctl.control.runs.store import RayStore, Store, read_json
from clusterctl.control.runs.worker_results import WorkerResult, overlaid
from clusterctl.errors import BadInput, Error
from clusterctl.node.files import file_io, listing
from clusterctl.node.files.endpoints import Entries

Tree = dict[str, list[int]]  # the size and the modification time, by name
EARLIER = "earlier-"  # begins the fetched name of a part that an earlier attempt left


def fetch(
    store: Store,
    run_id: str,
    folder: Path,
    only: Sequence[str] = (),
    on_workers: Sequence[WorkerResult] = (),
    stale: Sequence[str] = (),
) -> int:
    """Copies a run folder, or its top-level parts named in `only`, to `folder`. Returns their total size.

    The results in `on_workers`, which never reached the head, replace the head's older files. The parts
    in `stale` are not the run's result, so their copies get the prefix EARLIER.
    """
    parts = [part.strip("/") for part in only]
    _refuse_stale(run_id, parts, stale)

    wanted = [*parts, protocol.JOB] if parts else []
    entries = overlaid(_entries(store, run_id, wanted, stale), on_workers)
    if wanted:
        entries = {name: entry for name, entry in entries.items() if top(name) in wanted}

    if not entries:
        raise Error(
            f"{run_id} has no folder in {store.root}: it never started, or did not come from clusterctl"
        )
    missing = [part for part in parts if part not in entries]
    if missing:
        everything = overlaid(_entries(store, run_id, stale=stale), on_workers)
        there = ", ".join(shown(name) for name in everything if "/" not in name)
        raise BadInput(f"--only {missing[0]}: {run_id} has no such part; it has {there}")

    size = 0
    with claimed(folder, run_id, entries):
        for result in reversed(on_workers):
            size += _copy_from_worker(result, folder, entries)
            remaining = entries.keys() - set(result.merge.moves.values())
            entries = {name: entries[name] for name in sorted(remaining)}
        for part in stale:
            size += _copy_stale(store, run_id, part, folder, entries)
            entries = {name: entry for name, entry in entries.items() if top(name) != EARLIER + part}
        size += _copy(store, run_id, folder, entries)

    if not parts:
        for result in on_workers:
            result.note_fetched()
    return size


def _refuse_stale(run_id: str, parts: Sequence[str], stale: Sequence[str]) -> None:
    """Raises an error if the user has asked for a part that only an earlier attempt has written."""
    for part in parts:
        if part in stale:
            raise BadInput(
                f"--only {part}: {run_id} was resumed and has not finished since, so its {part} lacks the "
                f"later steps; let the run finish (`clusterctl submit --resume {run_id}` if it has ended), "
                f"or fetch the old one with --only {EARLIER}{part}"
            )


def _copy_stale(store: Store, run_id: str, part: str, folder: Path, wanted: Entries) -> int:
    """Copies a stale part to a folder with the prefix EARLIER, if it is wanted. Returns its size."""
    renamed = EARLIER + part
    inside = {
        name.removeprefix(f"{renamed}/"): entry
        for name, entry in wanted.items()
        if name.startswith(f"{renamed}/")
    }
    if not inside:
        return 0
    console.say(f"{part}/ is from before the run was resumed, and is copied as {renamed}/")
    return _copy(store, f"{run_id}/{part}", folder / renamed, inside)


def _copy_from_worker(result: WorkerResult, folder: Path, wanted: Entries) -> int:
    """Copies the wanted files that only a worker has to `folder`, and returns their total size."""
    size = 0
    for subfolder, names in result.merge.by_subfolder().items():
        own = {name: result.work["changed"][name] for name in names if result.merge.moves[name] in wanted}
        if own:
            console.say(f"Copying files that are only {working_copies.whereabouts(result.copy)}")
            store, source = result.location
            size += _copy(store, source, folder / subfolder, own)
    return size


def best(store: Store, run_id: str, folder: Path, on_workers: Sequence[WorkerResult] = ()) -> int:
    """Copies a run's best checkpoint, by the job's [checkpoint] score and order. Returns its size."""
    run_folder = run_id
    for result in reversed(on_workers):  # a driver that ran on a worker has all of the run's checkpoints
        if any(name.startswith(f"{protocol.CHECKPOINTS}/best/") for name in result.merge.moves.values()):
            store, run_folder = result.location

    root = f"{run_folder}/{protocol.CHECKPOINTS}/best"
    documents = store.remote(file_io.documents)(root, "score.json")
    scores = {name: found for name, found in documents.items() if "." not in name}
    if not scores:
        raise Error(
            f"{run_id} has kept no best checkpoint. A run keeps one after a step that it has scored, "
            "if checkpoint.keep is 1 or more"
        )

    order = read_json(store, f"{run_folder}/{protocol.JOB}")["job"]["checkpoint"]["order"]
    sign = 1 if order == "max" else -1
    name = max(scores, key=lambda name: (sign * scores[name]["score"], scores[name]["step"]))
    console.say(f"The best is step {scores[name]['step']}, with a score of {scores[name]['score']:.4g}")

    entries = store.remote(listing.entries)(f"{root}/{name}")
    with claimed(folder, run_id, entries):
        return _copy(store, f"{root}/{name}", folder, entries)


def copy(store: Store, source: str, folder: Path, tree: Tree) -> int:
    """Copies the files named in `tree` from the head's folder `source`, and returns their total size."""
    entries = store.remote(listing.entries)(source)
    return _copy(store, source, folder, {name: entry for name, entry in entries.items() if name in tree})


def _entries(store: Store, run_id: str, only: Sequence[str] = (), stale: Sequence[str] = ()) -> Entries:
    """Lists a run folder on the head, or the parts of it in `only`, without clusterctl's private files.

    In `only` and in the result, the parts in `stale` have the prefix EARLIER.
    """
    name_on_head = {EARLIER + part: part for part in stale}
    listed = store.remote(listing.entries)(run_id, [name_on_head.get(part, part) for part in only])

    entries = {}
    for name, entry in listed.items():
        if not working_copies.is_private(name):
            prefix = EARLIER if top(name) in stale else ""
            entries[prefix + name] = entry
    return entries


def _copy(store: Store, source: str, folder: Path, entries: Entries) -> int:
    """Downloads entries, reports those that are left out or were links, and returns their total size."""
    if isinstance(store, RayStore):
        refused = {"kind": "omitted", "reason": "its name is not UTF-8, which Ray's API needs; rename it"}
        entries = entries | {name: refused for name in entries if re.search("[\udc80-\udcff]", name)}

    size = download(store, source, folder, entries)
    for name, entry in entries.items():
        if entry["kind"] == "omitted":
            console.warn(f"left out {shown(name)}: {shown(entry['reason'])}")
        elif entry["kind"] == "file" and "link" in entry:
            link = shown(entry["link"])
            console.say(f"{shown(name)} is a link to {link}; that file is copied in its place")
    return size
