"""Keeps `fetch` from replacing a user's own files, and from mixing two runs in one folder.

A local folder belongs to the run whose job.json it holds. If there is no job.json, or the folder also has the
user's own files, a marker file names the run and the top-level parts that were fetched.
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
    """Claims a local folder for a run, around the block that copies the run's `entries` into it.

    Raises an error if the folder holds another run, or if the copy would replace a file of the user's.
    """
    marker = _read(folder, MARKER)
    holder = marker.get("run") or _read(folder, protocol.JOB).get("id")
    if holder not in (None, run_id):
        raise BadInput(
            f"{folder} holds the run {holder}, which this would mix with {run_id}; choose another folder"
        )
    if holder and not marker:  # the whole folder is an earlier fetch of this run
        yield
        return

    fetched = set(marker.get("parts", []))
    _refuse_to_replace(folder, {name: entry for name, entry in entries.items() if top(name) not in fetched})

    fetched |= {top(name) for name in entries}
    with contextlib.suppress(OSError):  # the copy then fails too, and says why
        folder.mkdir(parents=True, exist_ok=True)
        file_io.write_json(folder / MARKER, {"format": FORMAT, "run": run_id, "parts": sorted(fetched)})

    yield

    has_own_files = any(path.name not in (MARKER, *fetched) for path in folder.iterdir())
    if not has_own_files and _read(folder, protocol.JOB).get("id") == run_id:
        file_io.delete(folder / MARKER)


def top(name: str) -> str:
    """Returns the first component of a relative path."""
    return name.partition("/")[0]


def _read(folder: Path, name: str) -> dict[str, Any]:
    """Returns a JSON file of a local folder, or {} if the file is missing or the folder is inaccessible."""
    return file_io.read_json(folder / name) if os.access(folder, os.X_OK) else {}


def _refuse_to_replace(folder: Path, entries: Entries) -> None:
    """Raises an error if an entry would overwrite a local file with another size or modification time."""
    for name, entry in entries.items():
        path = folder / name
        if entry["kind"] == "omitted" or not os.access(path, os.F_OK) or path.is_dir() or path.is_symlink():
            continue

        local = path.stat()
        if local.st_size != entry.get("size") or local.st_mtime_ns != entry.get("mtime"):
            raise BadInput(
                f"{shown(str(path))} did not come from this run, and would be replaced; "
                "move it away, or choose another folder"
            )
