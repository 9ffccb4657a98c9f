"""Lists a folder for copying to another machine, taking care of symbolic links that would break there."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Dict

Entry = Dict[str, Any]

_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


def entries(path: str, only: Sequence[str] = ()) -> dict[str, Entry]:
    """Returns all entries below `path`, or below the names in `only`. A folder comes before its contents.

    An entry's `kind` is one of:
      file     with `size`, `mtime` and `mode`; and `link`, if it is a link to a file outside the listing
      folder   with `mode`
      link     with a relative `link` that leads to a place within the listing
      omitted  with a `reason` for the user; and `unreadable`, if it could not be read
    """
    root = Path(os.path.realpath(Path(path).expanduser()))
    if not root.is_dir():
        return {}

    found = {}
    waiting = [name for name in _children(root, "") if not only or name in only]
    while waiting:
        name = waiting.pop()
        try:
            found[name] = _entry(root, name, only)
            if found[name]["kind"] == "folder":
                waiting += _children(root, name)
        except FileNotFoundError:  # a running job removed it
            found.pop(name, None)
        except OSError as error:
            found[name] = _unreadable(error.strerror)
    return dict(sorted(found.items()))


def _children(root: Path, name: str) -> Iterator[str]:
    """Yields the paths, relative to `root`, of what its subfolder `name` directly contains."""
    return (Path(name, child.name).as_posix() for child in (root / name).iterdir())


def _entry(root: Path, name: str, only: Sequence[str]) -> Entry:
    """Describes one name below `root`. A link to a file outside the listing is described as that file."""
    path = root / name
    link = {}
    if path.is_symlink():
        text = os.readlink(path)
        end = Path(os.path.realpath(path))
        if _is_listed(os.path.relpath(end, root), only):
            # A `..` that follows a name may pass through another link, and so lead elsewhere in the copy.
            is_direct = not Path(text).is_absolute() and os.path.normpath(text) == str(Path(text))
            is_portable = is_direct and _is_listed(str(Path(name).parent / text), only)
            return {"kind": "link", "link": text if is_portable else os.path.relpath(end, path.parent)}
        if not end.exists():
            return _omitted(f"it is a link to {text}, which does not exist")
        if end.is_dir() and name not in only:
            fix = "" if "/" in name else "; name it with --only to copy that folder"
            return _omitted(f"it is a link to the folder {text}, outside what is copied{fix}")
        link = {"link": text}

    facts = path.stat()
    mode = facts.st_mode & 0o777
    if stat.S_ISDIR(facts.st_mode):
        return {"kind": "folder", "mode": mode}
    if not stat.S_ISREG(facts.st_mode):
        kind = _SPECIAL.get(stat.S_IFMT(facts.st_mode), "a device")
        return _omitted(f"it is a link to {kind}" if link else f"it is {kind}")
    if not os.access(path, os.R_OK):
        return _unreadable("Permission denied")
    return {"kind": "file", "size": facts.st_size, "mtime": facts.st_mtime_ns, "mode": mode, **link}


def _is_listed(relative: str, only: Sequence[str]) -> bool:
    """True if a relative path stays inside the listed folder, and below one of `only` if that is given."""
    first = os.path.normpath(relative).partition("/")[0]
    return first in only if only else first != ".."


def _omitted(reason: str) -> Entry:
    return {"kind": "omitted", "reason": reason}


def _unreadable(cause: str | None) -> Entry:
    return {**_omitted(f"it cannot be read ({cause})"), "unreadable": True}
