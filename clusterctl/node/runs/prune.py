"""The node's side of `prune`: finds the inputs and Python environments in use, and deletes the others."""

from __future__ import annotations

import contextlib
import json
import re
import time
from pathlib import Path
from typing import TypedDict, cast

from .. import Refusal, paths, service
from ..envs import environments as envs
from ..files import file_io
from ..records import Lock
from . import accounts, disk, run_state
from .run_backups import BACKUPS, NEXT

_NAME = re.compile(r"(?<=/)[\w.-]*[0-9a-f]{8}(?![\w.-])")  # of an input or an environment, within a path
LOCK_SECONDS = 10


class NamesInUse(TypedDict):
    """The inputs and Python environments that are in use on a node, and the clusters that run on the node."""

    names: dict[str, str]  # of inputs and environments, each with one reason to keep it
    heads: list[str]  # the running clusters of which this node is the head
    workers: list[str]  # the running clusters in which this node is a worker


class Item(TypedDict):
    """One input, Python environment or set of downloads that `prune` deletes or keeps."""

    kind: str
    path: str
    bytes: int
    kept: str  # the reason to keep the item, or "" if it is deleted


def needs(folders: list[str]) -> NamesInUse:
    """Returns the inputs and Python environments that this account's clusters, runs and backups still need.

    It reads the settings of every cluster on this node, and the runs in `folders` and in every cluster's runs
    folder.
    """
    found = NamesInUse(names={}, heads=[], workers=[])
    home = Path(paths.HOME).expanduser()
    roots = {*home.glob("*/runs"), *(Path(folder).expanduser() for folder in folders)}
    for file in sorted(home.glob("*/nodes/*/spec.json")):
        spec = file_io.read_json(file)
        cluster = file.parents[2].name
        reason = f"{file.parent.name} of the cluster {cluster} was last started in it"
        found["names"].update(dict.fromkeys(_NAME.findall(json.dumps(spec)), reason))

        if spec.get("runs"):
            roots.update(run.parent for run in accounts.runs(spec["runs"]).values())
            roots.add(Path(spec["runs"]).expanduser())

        state = service.state(cluster)
        if state["running"] and state["spec"]["head"]:
            found["heads"].append(cluster)
        elif state["running"]:
            found["workers"].append(cluster)

    runs: list[Path] = []
    for root in roots:
        runs += root.glob(f"{BACKUPS}/*")
        runs += root.glob("[!.]*")

    for run in runs:
        with contextlib.suppress(PermissionError):  # the run is another account's
            job_files = [run / "job.json", run / NEXT / "job.json"]
            jobs = [file_io.contents(file).decode(errors="replace") for file in job_files]
            reason = _why_needed(run, any(map(_may_be_command, jobs)))
            if reason:
                found["names"].update(dict.fromkeys(_NAME.findall("".join(jobs)), reason))
    return found


def _may_be_command(job_json: str) -> bool:
    """Returns whether the text of a job.json describes a `command` job.

    A file that is not JSON counts as one, so that damage never causes a run's inputs to be deleted.
    """
    if not job_json:
        return False
    try:
        stored = json.loads(job_json)
    except (ValueError, RecursionError):
        return True

    job = stored.get("job") if isinstance(stored, dict) else None
    return isinstance(job, dict) and job.get("engine") == "command"


def _why_needed(run: Path, is_command: bool) -> str:
    """Returns why the inputs and the environment of a run or a backup must stay, or "" if they may go."""
    if run.parent.name == BACKUPS:
        return f"{run.name} can be resumed from its backup"
    status = run_state.read(run).get("status")
    if status and status not in run_state.ENDED:
        return f"{run.name} is {status}"

    has_checkpoint = any(run.glob(f"{disk.CHECKPOINTS}/*"))
    is_resumable = has_checkpoint or (is_command and status != run_state.SUCCEEDED)
    return f"{run.name} can be resumed" if is_resumable else ""


def inputs(folder: str, needed: dict[str, str], keep_all: str, days: float, check: bool) -> list[Item]:
    """Deletes the uploaded inputs in `folder` that are not `needed` and are older than `days`. Lists all
    inputs.

    `keep_all` is a reason to keep every input, or "". With `check`, nothing is deleted.
    """
    found: list[Item] = []
    for path in sorted(Path(folder).expanduser().glob(accounts.INPUT_PATTERN)):
        reason = needed.get(path.name) or keep_all
        if not reason:
            reason = _why_others_need(path)
        item = _item("input", path, reason, days)
        shown_path = next(path.glob("[!.]*"), path)  # the uploaded file or folder has the telling name
        found.append({**item, "path": str(shown_path)})
        if not item["kept"] and not check:
            disk.discard(path)
    return found


def _why_others_need(path: Path) -> str:
    """Returns why another account may need this input, or "" if none can.

    Earlier releases left inputs readable to all, and a job of another account used one that was there.
    """
    if path.lstat().st_mode & 0o011 and path.parent.lstat().st_mode & 0o011:
        for run in sorted(path.parents[1].glob(f"{accounts.RUNS}/[!.]*")):
            owner = accounts.other_owner(run)
            if owner:
                return f"{run.name} of the account {owner} may use it"
    return ""


def environments(folder: str, needed: dict[str, str], idle: bool, days: float, check: bool) -> list[Item]:
    """Deletes the Python environments in `folder` that are not `needed` and are older than `days`. Lists them
    all.

    If the store of downloads is `idle`, it also deletes the downloaded packages that no remaining environment
    was built from. With `check`, nothing is deleted.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        return []
    with (root / "turn").open("a") as held:
        busy = f"another clusterctl is building an environment in {root}; try again when it has finished"
        paths.await_lock(held.fileno(), LOCK_SECONDS, busy)

        built = sorted(file.parent for file in root.glob("[!.]*-*/pyvenv.cfg"))
        items = {path: _item("environment", path, needed.get(path.name, ""), days) for path in built}
        locks = [file_io.read_json(path / envs.LOCK) for path in built if items[path]["kept"]]
        if any(lock.get("format", envs.FORMAT) != envs.FORMAT for lock in locks):
            raise Refusal(f"{root} was written by a newer clusterctl; upgrade this one")

        listed: set[str] = set()
        for lock in filter(None, locks):
            listed.update(file["name"] for file in envs.files_of(cast(Lock, lock)))
        stored = root.glob("store/*") if idle else ()
        spare = [path for path in stored if path.name not in listed and not _why_too_new(path, days)]
        downloads = Item(kind="downloads", path=str(root / "store"), bytes=disk.size(spare), kept="")

        if not check:
            unneeded = [path for path in built if not items[path]["kept"]]
            for path in unneeded + spare:
                disk.discard(path)

    found = list(items.values())
    if spare:
        found.append(downloads)
    return found


def _item(kind: str, path: Path, reason: str, days: float) -> Item:
    """Measures an input or environment. It is kept for `reason`, or if it is another account's or too new."""
    if not reason and accounts.other_owner(path):
        reason = "it is another account's"
    return Item(kind=kind, path=str(path), bytes=disk.size([path]), kept=reason or _why_too_new(path, days))


def _why_too_new(path: Path, days: float) -> str:
    """Returns a reason to keep `path` if it arrived in the last `days`, or else "".

    An upload keeps the laptop's modification times, so the age is that of the last change of an inode.
    """
    now = time.time()
    last_change = max((facts.st_ctime for facts in disk.stats(path)), default=0)
    age = (now - last_change) / 86400
    return f"it is newer than --days {days:g}" if days and age < days else ""
