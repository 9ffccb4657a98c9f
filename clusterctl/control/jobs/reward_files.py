"""Chooses which of the files and folders beside a reward function travel with it."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

MAX_BYTES, MAX_FILES = 5 << 20, 500  # of all that the reward's code does not name
_PRIVATE = re.compile(
    r"\..*|id_(rsa|ecdsa|ed25519).*|kaggle\.json|.*\.(toml|pem|ppk|p12|pfx|env)"
    r"|.*(secret|credential|passw|(?<![a-z])(api)?(key|token)s?(?![a-z])).*",
    re.IGNORECASE,
)
_NOT_SOURCES = ("pyvenv.cfg", "job.json", ".git")  # mark an environment, a fetched run, another project
Walk = Callable[[Path], Iterator[Path]]


def beside(
    reward: Path, sources: Collection[Path], walk: Walk, is_ignored: Callable[[Path], bool]
) -> tuple[list[Path], list[str]]:
    """Returns the files to ship, and the names that are left out for their size.

    The folder may be a whole project or a home. So what is large, private, ignored or one of the job's other
    `sources` goes only if the code names it.
    """

    def stays(path: Path) -> bool:
        return any(map(_PRIVATE.fullmatch, path.relative_to(reward.parent).parts)) or is_ignored(path)

    entries = sorted(reward.parent.iterdir())
    files = [entry for entry in entries if entry.suffix == ".py" and entry.is_file()]
    named = _named(reward, entries, walk)
    files += [file for entry in named for file in walk(entry)]
    sizes = {}
    for entry in entries:
        skipped = entry in files or entry in named or stays(entry)
        with contextlib.suppress(PermissionError):
            if skipped or any((entry / mark).exists() for mark in _NOT_SOURCES):
                continue
            found = list(itertools.islice(walk(entry), MAX_FILES + 1))
            found = [file for file in found if file.resolve() not in sources and os.access(file, os.R_OK)]
            found = [file for file in found if not stays(file)]
            sizes[entry] = sum(file.stat().st_size for file in found), found
    room = MAX_BYTES
    count = MAX_FILES
    left_out = []
    for entry, (size, found) in sorted(sizes.items(), key=lambda item: item[1][0]):
        if size <= room and len(found) <= count:
            files = files + found
            room = room - size
            count = count - len(found)
        elif entry.resolve() not in sources:
            left_out.append(entry.name)
    return files, left_out


def _named(reward: Path, entries: list[Path], walk: Walk) -> list[Path]:
    """Returns the entries that the reward imports or quotes, or that the code which it imports does."""
    named = []
    unread = [reward]
    while unread:
        code = unread.pop().read_text("utf-8", "replace")
        words = {*re.findall(r"""["'](?:\./|\{\w+\}/|/)?([^"'/\n]+)(?=["'/])""", code)}
        imported = " ".join(re.findall(r"^\s*(?:from|import) ([\w., ]+)", code, re.MULTILINE))
        modules = {*re.findall(r"\w+", imported)}
        for entry in entries:
            is_module = entry.name.removesuffix(".py") in modules and any(
                f.suffix == ".py" for f in walk(entry)
            )
            is_path = entry.name in words and ("." in entry.name or re.search(_as_path(entry.name), code))
            if entry not in named and (is_module or is_path):
                named.append(entry)
                unread += [file for file in walk(entry) if file.suffix == ".py"] if is_module else []
    return named


def _as_path(name: str) -> str:
    """A quoted word with no suffix, such as "data", may just as well be a key."""
    word = re.escape(name)
    return rf"""["'/]{word}/|(/|Path\(|open\(|join\(.*,|from_pretrained\(|listdir\()\s*["'](\./)?{word}["']"""
