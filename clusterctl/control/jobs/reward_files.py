"""Chooses which of the files and folders beside a reward function's file are shipped with it."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

# Limits on the total of the files that are shipped although the reward's code does not name them.
MAX_BYTES = 5 << 20
MAX_FILES = 500
_PRIVATE = re.compile(
    r"\..*|id_(rsa|ecdsa|ed25519).*|kaggle\.json|.*\.(toml|pem|ppk|p12|pfx|env)"
    r"|.*(secret|credential|passw|(?<![a-z])(api)?(key|token)s?(?![a-z])).*",
    re.IGNORECASE,
)
_NOT_SOURCES = ("pyvenv.cfg", "job.json", ".git")  # mark a virtualenv, a fetched run and another project
Walk = Callable[[Path], Iterator[Path]]


def beside(
    reward: Path, sources: Collection[Path], walk: Walk, is_ignored: Callable[[Path], bool]
) -> tuple[list[Path], list[str]]:
    """Returns the files to ship from a reward file's folder, and the names that are left out for their size.

    The folder may be a whole project or a home directory. So anything that is large, private, ignored, or
    among the job's other inputs (`sources`) is shipped only if the code names it.
    """

    def is_excluded(path: Path) -> bool:
        parts = path.relative_to(reward.parent).parts
        return any(_PRIVATE.fullmatch(part) for part in parts) or is_ignored(path)

    entries = sorted(reward.parent.iterdir())
    files = [entry for entry in entries if entry.suffix == ".py" and entry.is_file()]
    named = _named(reward, entries, walk)
    for entry in named:
        files += walk(entry)

    optional = {}  # the size and the files of each entry that the code does not name
    for entry in entries:
        if entry in files or entry in named or is_excluded(entry):
            continue
        with contextlib.suppress(PermissionError):
            if any((entry / mark).exists() for mark in _NOT_SOURCES):
                continue
            found = list(itertools.islice(walk(entry), MAX_FILES + 1))
            found = [file for file in found if file.resolve() not in sources and os.access(file, os.R_OK)]
            found = [file for file in found if not is_excluded(file)]
            size = sum(file.stat().st_size for file in found)
            optional[entry] = (size, found)

    bytes_left = MAX_BYTES
    files_left = MAX_FILES
    left_out = []
    smallest_first = sorted(optional.items(), key=lambda item: item[1][0])
    for entry, (size, found) in smallest_first:
        if size <= bytes_left and len(found) <= files_left:
            files += found
            bytes_left -= size
            files_left -= len(found)
        elif entry.resolve() not in sources:
            left_out.append(entry.name)
    return files, left_out


def _named(reward: Path, entries: list[Path], walk: Walk) -> list[Path]:
    """Returns the files and folders that the reward's code imports or names in a string, following its
    imports.
    """
    named = []
    unread = [reward]
    while unread:
        code = unread.pop().read_text("utf-8", "replace")
        words = {*re.findall(r"""["'](?:\./|\{\w+\}/|/)?([^"'/\n]+)(?=["'/])""", code)}
        imported = " ".join(re.findall(r"^\s*(?:from|import) ([\w., ]+)", code, re.MULTILINE))
        modules = {*re.findall(r"\w+", imported)}
        for entry in entries:
            is_imported = entry.name.removesuffix(".py") in modules
            is_module = is_imported and any(file.suffix == ".py" for file in walk(entry))
            is_path = entry.name in words and ("." in entry.name or re.search(_as_path(entry.name), code))
            if entry not in named and (is_module or is_path):
                named.append(entry)
                if is_module:
                    unread += [file for file in walk(entry) if file.suffix == ".py"]
    return named


def _as_path(name: str) -> str:
    """Returns a regular expression that finds `name` where code uses it as a path.

    Quotes alone are not enough: a word with no suffix, such as "data", may just as well be a dictionary key.
    """
    word = re.escape(name)
    return rf"""["'/]{word}/|(/|Path\(|open\(|join\(.*,|from_pretrained\(|listdir\()\s*["'](\./)?{word}["']"""
