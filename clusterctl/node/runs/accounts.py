"""Finds and creates each account's own folders in a shared `storage`, and finds the folder of each run.

    STORAGE/clusterctl-ACCOUNT/runs, inputs    everything that this release stores
    STORAGE/runs, inputs                       what earlier releases stored, which stays there

A parameter named `common` is the path STORAGE/runs, which stands for all of these folders of runs. If the
inventory has no `storage`, that path is the only folder of runs.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
import tempfile
from pathlib import Path
from typing import TypedDict

from .. import Refusal, RefusalWithFix
from ..files import file_io

PREFIX = "clusterctl-"
RUNS = "runs"
INPUTS = "inputs"
INPUT_PATTERN = "[0-9a-f]" * 12  # the folder of one input
MODES = {"owner": 0o700, "group": 0o750, "everyone": 0o755}  # by `run_readers`

# Caches `_uid_in`. The key includes the host's name, since Ray sends this cache to other nodes with the code.
_uids: dict[tuple[str, Path], int | None] = {}


class Places(TypedDict):
    """Where this account's new runs are stored, and where the runs that are stored elsewhere can be found."""

    own: str  # the folder of this account's new runs
    elsewhere: dict[str, str]  # the folder of runs that holds each run which is not in `own`, by its ID


def own_folder(storage: str) -> str:
    """Returns this account's folder in a shared `storage`: STORAGE/clusterctl-ACCOUNT."""
    return f"{storage.rstrip('/')}/{PREFIX}{_name(os.getuid())}"


def _name(uid: int) -> str:
    """Returns the name of the account with this user ID, or the number if the account has no name."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in a container
        return str(uid)


def is_ours(path: Path) -> bool:
    """True if this account owns `path`, even on a network file system that maps it to another user ID."""
    owner = path.lstat().st_uid
    if owner == os.getuid():
        return True

    place = (os.uname().nodename, path.parent)
    if place not in _uids:
        _uids[place] = _uid_in(path.parent)
    return owner == _uids[place]


def _uid_in(folder: Path) -> int | None:
    """Returns the user ID that owns the files that this account creates in `folder`, or None if it cannot
    write.

    NFS and SMB may map this account to another user ID.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".clusterctl-") as file:
            return os.fstat(file.fileno()).st_uid
    except OSError:
        return None


def other_owner(path: Path) -> str | None:
    """Returns the name of the account that owns `path`, or None if this account owns it or it is missing."""
    with contextlib.suppress(OSError):
        return None if is_ours(path) else _name(path.lstat().st_uid)
    return None


def require_own_run(run: Path) -> None:
    """Raises Refusal if the run's folder belongs to another account."""
    owner = other_owner(run)
    if owner:
        raise Refusal(
            f"{run.name} belongs to the account {owner}; you can only fetch it, or use it as run:ID"
        )


# Finding runs


def _folders_of_runs(common: str) -> list[str]:
    """Returns every folder that may hold runs: this account's, the common one, and other accounts'.

    This account's folder comes first, so that another account cannot hide a run by reusing its ID.
    """
    storage = os.path.dirname(common)  # noqa: PTH120  (it keeps a leading ~ and the spelling)
    own = own_folder(storage)
    others = sorted(f"{storage.rstrip('/')}/{entry.name}" for entry in _entries(storage, f"{PREFIX}*"))
    others_runs = [f"{other}/{RUNS}" for other in others if other != own]
    return [f"{own}/{RUNS}", common, *others_runs]


def _entries(folder: str, pattern: str) -> list[Path]:
    """Returns the entries of `folder` that match a glob pattern, or [] if the folder cannot be read."""
    try:
        return list(Path(folder).expanduser().glob(pattern))
    except OSError:  # it is private to another account
        return []


def _folder_by_run(common: str) -> dict[str, str]:
    """Returns the folder of runs that holds each visible run, keyed by the run's ID."""
    found: dict[str, str] = {}
    for folder in _folders_of_runs(common):
        for run in _entries(folder, "[!.]*"):
            found.setdefault(run.name, folder)
    return found


def runs(common: str) -> dict[str, Path]:
    """Returns the folder of each run that this account can see, by its ID."""
    return {run_id: Path(folder, run_id).expanduser() for run_id, folder in _folder_by_run(common).items()}


def places(common: str, shared: bool) -> Places:
    """Returns the folder for this account's new runs, and the folder of each run that is stored elsewhere.

    `shared` is True if the inventory has a `storage`.
    """
    own = _folders_of_runs(common)[0] if shared else common
    elsewhere = {run_id: folder for run_id, folder in _folder_by_run(common).items() if folder != own}
    return {"own": own, "elsewhere": elsewhere}


def folder_for(places: Places, path: str) -> str:
    """Returns the folder of runs that a relative path such as "RUN_ID/log.txt" starts from."""
    run_id = path.partition("/")[0]
    return places["elsewhere"].get(run_id, places["own"])


def writable(storage: str) -> dict[str, list[str]]:
    """Returns the folders of runs and of inputs in `storage` in which this account may have stored files."""
    found = {}
    for kind in (RUNS, INPUTS):
        found[kind] = [f"{own_folder(storage)}/{kind}"]
        legacy = f"{storage.rstrip('/')}/{kind}"
        if os.access(Path(legacy).expanduser(), os.R_OK | os.W_OK):
            found[kind].append(legacy)
    return found


def beside(run: Path) -> list[Path]:
    """Returns the folders in which this account may keep files made from a run, such as model snapshots."""
    base = run.parents[1]
    own = Path(own_folder(str(base)))
    return [base / RUNS, base / INPUTS, own / RUNS, own / INPUTS]


# Creating folders and restricting their permissions


def prepare(path: str, readers: str) -> None:
    """Creates this account's folders beside the common folder `path`, and lets a new run's `readers` enter
    them.

    That permission is never withdrawn, since earlier runs may have other readers. Each run's own folder
    decides who can read the run.
    """
    storage = Path(path).expanduser().parent
    own = Path(own_folder(str(storage)))
    try:
        _make_storage(storage)
        for folder in (own, own / RUNS, own / INPUTS):
            _make_own(folder)
    except OSError as error:
        raise _unwritable(storage, error) from None

    _restrict(own / INPUTS, MODES["owner"])
    for folder in (own, own / RUNS):
        only_owner_writes = _mode(folder) & ~0o022
        _change_mode(folder, only_owner_writes | MODES[readers])
    close_earlier(str(storage), readers)


def prepare_inputs(folder: str) -> None:
    """Creates the folder of inputs in a `data_dir`, readable by this account alone."""
    inputs = Path(folder).expanduser()
    inputs.parent.mkdir(parents=True, exist_ok=True)
    _make_own(inputs)
    _restrict(inputs, MODES["owner"])


def _make_storage(storage: Path) -> None:
    """Creates the `storage` folder and its parents if they are missing.

    Each new folder gets its parent's permissions, so that every account that could have created it can use
    it.
    """
    if not storage.exists():
        _make_storage(storage.parent)
        with contextlib.suppress(FileExistsError):
            storage.mkdir()
            _change_mode(storage, _mode(storage.parent))


def _make_own(folder: Path) -> None:
    """Creates a private folder if it is missing. Raises Refusal if another account owns it."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    _require_own(folder)


def _require_own(folder: Path) -> None:
    """Raises Refusal if another account owns the folder, or the folder that it links to."""
    owner = other_owner(folder) or other_owner(folder.resolve())
    if owner:
        raise RefusalWithFix(
            f"{folder} belongs to {owner}, who could read and change what {_name(os.getuid())} stores in it",
            f"have {owner} remove it, or name another folder in the inventory",
        )


def _unwritable(folder: Path, error: OSError) -> Refusal:
    return RefusalWithFix(
        f"cannot write in {folder}: {error.strerror}",
        "make or mount it, writable for each account as with `chmod 1777`, or change cluster.storage",
    )


def close_earlier(base: str, readers: str) -> None:
    """Removes other accounts' access to the inputs and runs that earlier releases left readable to all.

    `base` is a `storage` or a `data_dir`. The runs stay readable to `readers`.
    """
    for folder in _entries(f"{base}/{INPUTS}", INPUT_PATTERN):
        with contextlib.suppress(OSError):  # `prune` has just deleted it
            if is_ours(folder):
                _restrict(folder, MODES["owner"])

    for run in _entries(f"{base}/{RUNS}", "[!.]*"):
        with contextlib.suppress(OSError):
            is_open = _mode(run) & 0o077 and is_ours(run)
            if is_open and "readers" not in file_io.read_json(run / ".order.json"):  # a run of release 0.1
                _restrict(run, MODES[readers])


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _restrict(folder: Path, allowed: int) -> None:
    """Removes from a folder every permission that is not in `allowed`. The set-group-ID bit stays."""
    _change_mode(folder, _mode(folder) & (allowed | stat.S_ISGID))


def _change_mode(folder: Path, mode: int) -> None:
    if mode != _mode(folder):  # a needless change would make `prune` take the folder for new
        folder.chmod(mode)


# For `doctor`


def probe(own: str, name: str) -> str:
    """Checks that this node could write this account's runs and inputs below `own`, without creating folders.

    A test file called `name` is left in the folder of runs, or in the nearest existing folder above it.
    Returns the path of that file.
    """
    top = Path(own).expanduser()
    for folder in (top, top / RUNS, top / INPUTS):
        _require_own(folder)

    runs_folder = _nearest_existing(top, RUNS)
    inputs_folder = _nearest_existing(top, INPUTS)
    for folder in dict.fromkeys([inputs_folder, runs_folder]):
        try:
            file_io.write(folder / name, b"1")
        except OSError as error:
            raise _unwritable(folder, error) from None
        if folder != runs_folder:
            file_io.delete(folder / name)
    return str(runs_folder / name)


def _nearest_existing(own: Path, kind: str) -> Path:
    """Returns the first that exists of the account's folder of this `kind`, its parent, and `storage`."""
    for folder in (own / kind, own):
        if os.path.lexists(folder):
            return folder
    return own.parent
