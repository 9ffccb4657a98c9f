"""The places that files are sent to: which nodes share one, and what else `sync` deletes there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
from pathlib import Path

from .. import Refusal
from . import file_io


def sha256(path: Path) -> str:
    return file_io.checksum(path, path.stat().st_size)


def claim(path: str, ticket: str, node: str) -> str:
    """Returns the first node that claimed `path` with this ticket. Making a link is atomic, on NFS too."""
    marker = _marker(path, ticket)
    try:
        marker.symlink_to(node)
    except FileExistsError:
        return os.readlink(marker)
    except OSError:  # the work that follows says what is wrong with the folder
        pass
    return node


def release(path: str, ticket: str) -> None:
    with contextlib.suppress(OSError):
        _marker(path, ticket).unlink()


def _marker(path: str, ticket: str) -> Path:
    target = Path(path).expanduser().absolute()
    folder = next(above for above in [target, *target.parents] if above.is_dir())
    return folder / f".clusterctl-{ticket}-{hashlib.sha256(os.fsencode(target)).hexdigest()[:8]}"


def may_prune(root: str) -> None:
    """Refuses a top-level folder, any account's home, and a folder that holds one."""
    top = Path(root).expanduser().resolve()
    accounts = pwd.getpwall()
    with contextlib.suppress(OSError, KeyError):  # a directory service may not list its accounts
        accounts.append(pwd.getpwuid(top.stat().st_uid))
    homes = [Path.home(), *(Path(account.pw_dir) for account in accounts if account.pw_dir)]
    homes += [home.resolve() for home in homes if home.name == top.name or home == Path.home()]
    if len(top.parts) < 3 or any(top in (home, *home.parents) for home in homes):
        raise Refusal(f"syncing to {top} would delete all else in it; name a folder of its own, or use copy")


def prune(root: str, keep: list[str], check: bool) -> list[str]:
    """Removes all below `root` except `keep`, and returns the removed names. Links are not followed."""
    top = Path(root).expanduser()
    kept = {top / name for name in keep}
    kept |= {above for path in kept for above in path.parents}
    extra = []
    for folder, folders, names in os.walk(top):
        extra += [Path(folder, name) for name in folders + names if Path(folder, name) not in kept]
        folders[:] = [name for name in folders if Path(folder, name) in kept]
    for path in [] if check else extra:
        file_io.delete(path)
    return sorted(path.relative_to(top).as_posix() for path in extra)
