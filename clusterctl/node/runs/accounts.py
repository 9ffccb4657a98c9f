"""Each account's own folders in a shared `storage`, and where a run lies.

    STORAGE/clusterctl-ACCOUNT/runs, inputs    all that is new
    STORAGE/runs, inputs                       what earlier releases stored; it stays there

A `common` path is STORAGE/runs, which stands for all of those folders of runs. Without `storage`, it is the
only one.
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

_uids: dict[tuple[str, Path], int | None] = {}  # of `_uid_in`, by host: Ray sends this along to other nodes


class Places(TypedDict):
    own: str  # the folder of this account's new runs
    elsewhere: dict[str, str]  # the folder of runs that holds each run which is not in `own`, by its ID


def own_folder(storage: str) -> str:
    return f"{storage.rstrip('/')}/{PREFIX}{_name(os.getuid())}"


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in a container
        return str(uid)


def is_ours(path: Path) -> bool:
    owner = path.lstat().st_uid
    if owner == os.getuid():
        return True
    place = os.uname().nodename, path.parent
    if place not in _uids:
        _uids[place] = _uid_in(path.parent)
    return owner == _uids[place]


def _uid_in(folder: Path) -> int | None:
    """Returns the owner of what this account makes in `folder`. NFS and SMB may map it to another."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".clusterctl-") as file:
            return os.fstat(file.fileno()).st_uid
    except OSError:
        return None


def other_owner(path: Path) -> str | None:
    """Returns the account that `path` belongs to, unless that is this one or there is no such path."""
    with contextlib.suppress(OSError):
        return None if is_ours(path) else _name(path.lstat().st_uid)
    return None


def require_own_run(run: Path) -> None:
    owner = other_owner(run)
    if owner:
        raise Refusal(
            f"{run.name} belongs to the account {owner}; you can only fetch it, or use it as run:ID"
        )


# Finding runs


def _folders_of_runs(common: str) -> list[str]:
    """This account's own is first, so that another account cannot hide one of its runs."""
    storage = os.path.dirname(common)  # noqa: PTH120  (it keeps a leading ~ and the spelling)
    own = own_folder(storage)
    others = sorted(f"{storage.rstrip('/')}/{at.name}" for at in _entries(storage, f"{PREFIX}*"))
    return [f"{own}/{RUNS}", common, *(f"{other}/{RUNS}" for other in others if other != own)]


def _entries(folder: str, pattern: str) -> list[Path]:
    try:
        return list(Path(folder).expanduser().glob(pattern))
    except OSError:  # it is private to another account
        return []


def _folder_by_run(common: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in _folders_of_runs(common):
        for run in _entries(folder, "[!.]*"):
            found.setdefault(run.name, folder)
    return found


def runs(common: str) -> dict[str, Path]:
    """Returns the folder of each run that this account can see, by its ID."""
    return {run_id: Path(folder, run_id).expanduser() for run_id, folder in _folder_by_run(common).items()}


def places(common: str, shared: bool) -> Places:
    """`shared` says that the inventory has `storage`."""
    own = _folders_of_runs(common)[0] if shared else common
    return {"own": own, "elsewhere": {run: at for run, at in _folder_by_run(common).items() if at != own}}


def folder_for(found: Places, path: str) -> str:
    """Returns the folder of runs from which `path`, such as "ID/log.txt", is counted."""
    return found["elsewhere"].get(path.partition("/")[0], found["own"])


def writable(storage: str) -> dict[str, list[str]]:
    """Returns the folders of RUNS and of INPUTS in which this account may have something."""
    found = {}
    for kind in (RUNS, INPUTS):
        earlier = f"{storage.rstrip('/')}/{kind}"
        usable = os.access(Path(earlier).expanduser(), os.R_OK | os.W_OK)
        found[kind] = [f"{own_folder(storage)}/{kind}", *([earlier] if usable else [])]
    return found


def beside(run: Path) -> list[Path]:
    """Returns the folders in which this account may keep what it has made from `run`, such as snapshots."""
    base = run.parents[1]
    return [Path(folder, kind) for folder in (base, own_folder(str(base))) for kind in (RUNS, INPUTS)]


# Making and closing folders


def prepare(path: str, readers: str) -> None:
    """Make this account's folders beside the common folder `path`, with a way in for a new run's `readers`.

    That way is never closed again, since each run has its own readers.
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
        _change_mode(folder, _mode(folder) & ~0o022 | MODES[readers])
    close_earlier(str(storage), readers)


def prepare_inputs(folder: str) -> None:
    """Make the folder of inputs in a `data_dir`, for this account alone."""
    inputs = Path(folder).expanduser()
    inputs.parent.mkdir(parents=True, exist_ok=True)
    _make_own(inputs)
    _restrict(inputs, MODES["owner"])


def _make_storage(storage: Path) -> None:
    """A missing one gets the mode of the folder above it, so that whoever could have made it can use it."""
    if not storage.exists():
        _make_storage(storage.parent)
        with contextlib.suppress(FileExistsError):
            storage.mkdir()
            _change_mode(storage, _mode(storage.parent))


def _make_own(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    _require_own(folder)


def _require_own(folder: Path) -> None:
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
    """Close to other accounts what earlier releases left open in `base`, a `storage` or a `data_dir`."""
    for folder in _entries(f"{base}/{INPUTS}", INPUT_PATTERN):
        with contextlib.suppress(OSError):  # `prune` has just deleted it
            if is_ours(folder):
                _restrict(folder, MODES["owner"])
    for run in _entries(f"{base}/{RUNS}", "[!.]*"):
        with contextlib.suppress(OSError):
            is_open = _mode(run) & 0o077 and is_ours(run)
            if is_open and "readers" not in file_io.read_json(run / ".order.json"):  # of release 0.1
                _restrict(run, MODES[readers])


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _restrict(folder: Path, allowed: int) -> None:
    _change_mode(folder, _mode(folder) & (allowed | stat.S_ISGID))


def _change_mode(folder: Path, mode: int) -> None:
    if mode != _mode(folder):  # a needless change would make `prune` take the folder for new
        folder.chmod(mode)


# For `doctor`


def probe(own: str, name: str) -> str:
    """Check that this node could write in each of the folders in `own`, without making them.

    Leaves a file `name` in the one for runs, or in the nearest folder above it, and returns its path.
    """
    top = Path(own).expanduser()
    for folder in (top, top / RUNS, top / INPUTS):
        _require_own(folder)
    storage = top.parent
    runs_at, inputs_at = (
        next((at for at in (top / kind, top) if os.path.lexists(at)), storage) for kind in (RUNS, INPUTS)
    )
    for folder in dict.fromkeys([inputs_at, runs_at]):
        try:
            file_io.write(folder / name, b"1")
        except OSError as error:
            raise _unwritable(folder, error) from None
        if folder != runs_at:
            file_io.delete(folder / name)
    return str(runs_at / name)
