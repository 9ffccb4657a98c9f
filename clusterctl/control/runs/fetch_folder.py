"""Keeps `fetch` from replacing a user's own files, and from mixing two runs in one folder.

A folder belongs to the run whose job.json it holds. Where that says too little, as in a folder that has other
files too, a marker names the run and the parts that were fetched.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.control.runs.download import shown
from clusterctl.errors import BadInput
from clusterctl.node.files import file_io
from clusterctl.node.files.endpoints import Entries

MARKER = ".clusterctl-fetch.json"
FORMAT = 1


@contextlib.contextmanager
def claimed(folder: Path, run_id: str, entries: Entries) -> Iterator[None]:
    """For the block that copies these entries of the run to `folder`."""
    marker = _read(folder, MARKER)
    holder = marker.get("run") or _read(folder, protocol.JOB).get("id")
    if holder not in (None, run_id):
        raise BadInput(
            f"{folder} holds the run {holder}, which this would mix with {run_id}; choose another folder"
        )
    if holder and not marker:
        yield
        return
    fetched = set(marker.get("parts", []))
    _refuse_to_replace(folder, {name: entry for name, entry in entries.items() if top(name) not in fetched})
    fetched |= set(map(top, entries))
    with contextlib.suppress(OSError):  # the copy then fails too, and says why
        folder.mkdir(parents=True, exist_ok=True)
        file_io.write_json(folder / MARKER, {"format": FORMAT, "run": run_id, "parts": sorted(fetched)})
    yield
    has_own_files = any(path.name not in (MARKER, *fetched) for path in folder.iterdir())
    if not has_own_files and _read(folder, protocol.JOB).get("id") == run_id:
        file_io.delete(folder / MARKER)


def top(name: str) -> str:
    return name.partition("/")[0]


def _read(folder: Path, name: str) -> dict[str, Any]:
    return file_io.read_json(folder / name) if os.access(folder, os.X_OK) else {}


def _refuse_to_replace(folder: Path, entries: Entries) -> None:
    for name, entry in entries.items():
        path = folder / name
        if entry["kind"] == "omitted" or not os.access(path, os.F_OK) or path.is_dir() or path.is_symlink():
            continue
        held = path.stat()
        if [held.st_size, held.st_mtime_ns] != [entry.get("size"), entry.get("mtime")]:
            raise BadInput(
                f"{shown(str(path))} did not come from this run, and would be replaced; "
                "move it away, or choose another folder"
            )
