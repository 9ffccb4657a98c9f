"""Chooses what `fetch` copies of a run folder, and says what it leaves out."""

import re
from collections.abc import Sequence
from pathlib import Path

from clusterctl.common.runfolder import protocol, working_copies
from clusterctl.control import console
from clusterctl.control.runs.download import download, shown
from clusterctl.control.runs.fetch_folder import claimed, top
from clusterctl.control.runs.store import RayStore, Store, read_json
from clusterctl.control.runs.worker_results import Held, overlaid
from clusterctl.errors import BadInput, Error
from clusterctl.node.files import file_io
from clusterctl.node.files import listing as node_listing
from clusterctl.node.files.endpoints import Entries

Listing = dict[str, list[int]]  # the size and the modification time, by name


def fetch(
    store: Store, run_id: str, folder: Path, only: Sequence[str] = (), held: Sequence[Held] = ()
) -> int:
    """Copy the run folder, or the parts of it named in `only`, and return their size.

    The work that is `held` on workers takes the place of the head's older files.
    """
    parts = [part.strip("/") for part in only]
    entries = overlaid(_entries(store, run_id, [*parts, protocol.JOB] if parts else []), held)
    if parts:
        entries = {name: entry for name, entry in entries.items() if top(name) in (*parts, protocol.JOB)}
    if not entries:
        raise Error(
            f"{run_id} has no folder in {store.root}: it never started, or did not come from clusterctl"
        )
    missing = [part for part in parts if part not in entries]
    if missing:
        there = ", ".join(shown(name) for name in overlaid(_entries(store, run_id), held) if "/" not in name)
        raise BadInput(f"--only {missing[0]}: {run_id} has no such part; it has {there}")
    size = 0
    with claimed(folder, run_id, entries):
        for one in reversed(held):
            size += _copy_held(one, folder, entries)
            entries = {name: entries[name] for name in sorted(entries.keys() - {*one.merge.moves.values()})}
        size += _copy(store, run_id, folder, entries)
    for one in () if parts else held:
        one.note_fetched()
    return size


def _copy_held(held: Held, folder: Path, wanted: Entries) -> int:
    size = 0
    for subfolder, names in held.merge.by_subfolder().items():
        own = {name: held.work["changed"][name] for name in names if held.merge.moves[name] in wanted}
        if own:
            console.say(f"Copying files that are only {working_copies.whereabouts(held.copy)}")
            size += _copy(*held.place, folder / subfolder, own)
    return size


def best(store: Store, run_id: str, folder: Path, held: Sequence[Held] = ()) -> int:
    """Copy the checkpoint that ranks first by the job's [checkpoint] score and order."""
    place = store, run_id
    for one in reversed(held):  # a placed driver's copy has all of the run's checkpoints
        if any(name.startswith(f"{protocol.CHECKPOINTS}/best/") for name in one.merge.moves.values()):
            place = one.place
    store, run_folder = place
    root = f"{run_folder}/{protocol.CHECKPOINTS}/best"
    documents = store.remote(file_io.documents)(root, "score.json")
    scores = {name: found for name, found in documents.items() if "." not in name}
    if not scores:
        raise Error(
            f"{run_id} has kept no best checkpoint; that needs checkpoint.keep of 1 or more in the job"
        )
    order = read_json(store, f"{run_folder}/{protocol.JOB}")["job"]["checkpoint"]["order"]
    sign = 1 if order == "max" else -1
    name = max(scores, key=lambda name: (sign * scores[name]["score"], scores[name]["step"]))
    console.say(f"The best is step {scores[name]['step']}, with a score of {scores[name]['score']:.4g}")
    entries = store.remote(node_listing.entries)(f"{root}/{name}")
    with claimed(folder, run_id, entries):
        return _copy(store, f"{root}/{name}", folder, entries)


def copy(store: Store, source: str, folder: Path, listing: Listing) -> int:
    """Copy the files of `listing`, a `tree` of `source`."""
    entries = store.remote(node_listing.entries)(source)
    return _copy(store, source, folder, {name: entry for name, entry in entries.items() if name in listing})


def _entries(store: Store, run_id: str, only: Sequence[str] = ()) -> Entries:
    entries = store.remote(node_listing.entries)(run_id, only)
    return {name: entry for name, entry in entries.items() if not working_copies.is_private(name)}


def _copy(store: Store, source: str, folder: Path, entries: Entries) -> int:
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
