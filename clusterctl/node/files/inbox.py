"""Manages the folders that files are sent to: detects nodes that share one, and deletes extras for `sync`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
from pathlib import Path

from .. import Refusal
from . import file_io


def sha256(path: Path) -> str:
    """Returns the SHA-256 of a whole file, without using the digest cache."""
    return file_io.checksum(path, path.stat().st_size)


def claim(path: str, ticket: str, node: str) -> str:
    """Chooses one node to write to `path` when several nodes share that folder. Returns the chosen node.

    The first node to call this with a given `ticket` wins. Its claim is a symbolic link, whose creation is
    atomic, on NFS too.
    """
    marker = _marker(path, ticket)
    try:
        marker.symlink_to(node)
    except FileExistsError:
        return os.readlink(marker)
    except OSError:  # the work that follows says what is wrong with the folder
        pass
    return node


def release(path: str, ticket: str) -> None:
    """Deletes the marker that `claim` created for this path and ticket."""
    with contextlib.suppress(OSError):
        _marker(path, ticket).unlink()


def _marker(path: str, ticket: str) -> Path:
    """Returns the path of the link that marks a claim on `path`, in its nearest existing folder."""
    target = Path(path).expanduser().absolute()
    folder = next(above for above in [target, *target.parents] if above.is_dir())
    digest = hashlib.sha256(os.fsencode(target)).hexdigest()
    return folder / f".clusterctl-{ticket}-{digest[:8]}"


def may_prune(root: str) -> None:
    """Raises Refusal if `root` is too dangerous for `sync` to delete files in.

    That is a top-level folder, any account's home, or a folder that contains a home.
    """
    top = Path(root).expanduser().resolve()
    accounts = pwd.getpwall()
    with contextlib.suppress(OSError, KeyError):  # a directory service may not list its accounts
        accounts.append(pwd.getpwuid(top.stat().st_uid))

    homes = [Path.home(), *(Path(account.pw_dir) for account in accounts if account.pw_dir)]
    homes += [home.resolve() for home in homes if home.name == top.name or home == Path.home()]

    if len(top.parts) < 3 or any(top in (home, *home.parents) for home in homes):
        raise Refusal(f"syncing to {top} would delete all else in it; name a folder of its own, or use copy")


def prune(root: str, keep: list[str], check: bool) -> list[str]:
    """Deletes everything below `root` except the names in `keep`, and returns the deleted names.

    Symbolic links are not followed. With `check`, the names are returned but nothing is deleted.
    """
    top = Path(root).expanduser()
    kept = {top / name for name in keep}
    kept |= {above for path in kept for above in path.parents}

    extra = []
    for folder, folders, names in os.walk(top):
        extra += [Path(folder, name) for name in folders + names if Path(folder, name) not in kept]
        folders[:] = [name for name in folders if Path(folder, name) in kept]

    if not check:
        for path in extra:
            file_io.delete(path)
    return sorted(path.relative_to(top).as_posix() for path in extra)
