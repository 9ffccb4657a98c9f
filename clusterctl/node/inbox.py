"""Receives files. Each is written under a hidden name, and renamed once its checksum is right.

A file is described by its `size`, `mtime` in nanoseconds, `mode` and, where needed, `sha256`.
Its name is relative to `root`; the name "" is the root itself.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
import stat
from pathlib import Path
from typing import Any, Dict

from . import Refusal, files

IncomingFiles = Dict[str, Dict[str, Any]]


def sha256(path: Path) -> str:
    return files.checksum(path, path.stat().st_size)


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


def unsure(root: str, wanted: IncomingFiles) -> list[str]:
    """Returns the files whose size, time or mode is not as wanted. Their content is not read."""
    return [name for name, facts in wanted.items() if not _matches(Path(root, name).expanduser(), facts)]


def _matches(path: Path, facts: dict[str, Any]) -> bool:
    if not path.is_file():
        return False
    found, wanted = path.stat(), (facts["size"], facts["mtime"], facts["mode"])
    return (found.st_size, found.st_mtime_ns, stat.S_IMODE(found.st_mode)) == wanted


def lacking(root: str, wanted: IncomingFiles, check: bool) -> dict[str, int | None]:
    """Returns how many bytes of each differing file are here already, or None if only its mode differs."""
    found: dict[str, int | None] = {}
    for name, facts in wanted.items():
        path = Path(root, name).expanduser()
        if path.is_dir():
            raise Refusal(f"{path} is a folder, so no file can go there; give the file's whole path")
        if path.is_file() and path.stat().st_size == facts["size"] and sha256(path) == facts["sha256"]:
            if stat.S_IMODE(path.stat().st_mode) != facts["mode"]:
                found[name] = None
            if not check:
                _stamp(path, facts)
        else:
            part = part_of(path, facts["sha256"])
            found[name] = min(part.stat().st_size, facts["size"]) if part.exists() else 0
    return found


def part_of(path: Path, digest: str) -> Path:
    """Names a partial file by its content, so two senders write the same bytes and a change starts anew."""
    name = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
    return path.with_name(f".clusterctl-{name}-{digest[:16]}")


def write(root: str, pieces: list[dict[str, Any]], data: bytes) -> list[str]:
    """`data` holds `length` bytes for each piece. Returns the files that were dropped as damaged."""
    damaged, rest = [], memoryview(data)
    for piece in pieces:
        path = Path(root, piece["name"]).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        part = part_of(path, piece["sha256"])
        if piece["offset"] == 0 and piece["length"] < piece["size"]:
            for stale in set(path.parent.glob(part.name[:-16] + "*")) - {part}:
                stale.unlink(missing_ok=True)
        with os.fdopen(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(piece["offset"])
            file.write(rest[: piece["length"]])
        rest = rest[piece["length"] :]
        if piece["offset"] + piece["length"] == piece["size"] and not _finish(part, path, piece):
            damaged.append(piece["name"])
    return damaged


def _finish(part: Path, path: Path, facts: dict[str, Any]) -> bool:
    if sha256(part) != facts["sha256"]:
        part.unlink()
        return False
    with part.open("rb") as file:
        os.fsync(file.fileno())
    _stamp(part, facts)
    part.replace(path)
    return True


def _stamp(path: Path, facts: dict[str, Any]) -> None:
    if stat.S_IMODE(path.stat().st_mode) != facts["mode"]:
        path.chmod(facts["mode"])
    with contextlib.suppress(PermissionError):  # the time only saves a checksum at the next transfer
        os.utime(path, ns=(facts["mtime"], facts["mtime"]))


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
        files.delete(path)
    return sorted(path.relative_to(top).as_posix() for path in extra)
