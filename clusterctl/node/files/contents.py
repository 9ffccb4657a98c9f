"""Knows a job's model, data or code by its content, wherever it lies and whatever its folder is called."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypedDict

from . import digests

MODEL, DATA, CODE = "model", "data", "code"  # the kinds of input
# A model's weights are the files that match the first of these that any matches, as for a loader.
_WEIGHTS = (r"model\b[^/]*\.safetensors", r"[^/]*\.safetensors", r"pytorch_model\b[^/]*\.bin", r"[^/]*\.bin")
_SETTINGS = r"(?!score\.json)[^/]*\.(json|jinja|model|tiktoken|py)|(vocab|merges)\.txt|adapter/[^/]*\.json"
_ADAPTER = r"adapter/adapter_model\.\w+|nf4/base\.safetensors"  # LoRA's weights, and its base in 4 bits
_LEFT_BY_TOOLS = re.compile(r"\..*|__pycache__|cache-\w+\.arrow")
_IMPORT = re.compile(r"^\s*(?:from|import) ([\w., ]+)", re.MULTILINE)


class Content(TypedDict, total=False):
    digest: str  # the SHA-256 of a single file, or else `digests.combined` of the files that count
    weights: str  # the same of a model's weights alone


def counted(names: Iterable[str], kind: str) -> list[str]:
    """Returns those of an input's files that a job reads. The name "" is an input that is one file."""
    visible = [name for name in names if not any(map(_LEFT_BY_TOOLS.fullmatch, name.split("/")))]
    if kind != MODEL:
        return visible
    return [name for name in visible if re.fullmatch(_SETTINGS, name)] + weights_among(visible)


def weights_among(names: Iterable[str]) -> list[str]:
    names = list(names)
    matches = ([name for name in names if re.fullmatch(pattern, name)] for pattern in _WEIGHTS)
    return next(filter(None, matches), []) + [name for name in names if re.fullmatch(_ADAPTER, name)]


def of_digests(by_name: Mapping[str, str], kind: str) -> Content:
    """Returns the content of an input, given its files' digests. It is empty if no file counts."""
    found = {name: by_name[name] for name in counted(by_name, kind)}
    if not found:
        return {}
    content = Content(digest=found.get("") or digests.combined(found))
    if kind == MODEL and weights_among(found):
        content["weights"] = digests.combined({name: found[name] for name in weights_among(found)})
    return content


def of_files(files: Mapping[str, Path], kind: str) -> Content:
    return of_digests({name: digests.sha256(files[name]) for name in counted(files, kind)}, kind)


def files_of(path: Path, kind: str) -> dict[str, Path]:
    """Returns the input's files by name. Code is a file, and what it imports from beside it."""
    if path.is_file():
        return _with_imports(path) if kind == CODE else {"": path}
    below = _below(path, 2 if kind == MODEL else None)
    return {name: below[name] for name in counted(below, kind)}


def measure(path: str, places: Mapping[str, list[str]]) -> dict[str, Content]:
    """`places` has a path, counted from `path`, and a kind for each key. What cannot be read is left out."""
    found = {}
    for key, (place, kind) in places.items():
        with contextlib.suppress(OSError):
            files = files_of(_at(path, place), kind)
            content = of_files(files, kind)
            if content:
                found[key] = content
    return found


def exists(path: str, place: str) -> bool:
    return os.access(_at(path, place), os.F_OK)


def file_digests(path: str) -> dict[str, str]:
    """Returns the digest of every file below `path` that can be read."""
    found = {}
    for name, file in _below(Path(path).expanduser()).items():
        with contextlib.suppress(OSError):
            found[name] = digests.sha256(file)
    return found


def _at(path: str, place: str) -> Path:
    """Unlike Path.expanduser, this takes a name such as ~data.csv."""
    return Path(os.path.expanduser(path), os.path.expanduser(place))  # noqa: PTH111


def _below(folder: Path, levels: int | None = None) -> dict[str, Path]:
    """Follows links, as a hub's cache is made of them, but none that leads to a folder above it."""
    found = {}
    for entry in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) and folder.is_dir() else ():
        if entry.is_file():
            found[entry.name] = entry
        elif levels != 1 and entry.is_dir() and not any(entry.samefile(above) for above in entry.parents):
            inner = _below(entry, levels and levels - 1)
            found.update({f"{entry.name}/{name}": file for name, file in inner.items()})
    return found


def _with_imports(main: Path) -> dict[str, Path]:
    found = {main.name: main}
    unread = [main]
    while unread:
        imported = " ".join(_IMPORT.findall(unread.pop().read_text("utf-8", "replace")))
        for module in set(re.findall(r"\w+", imported)):
            for file in [*main.parent.glob(f"{module}.py"), *main.parent.glob(f"{module}/**/*.py")]:
                name = file.relative_to(main.parent).as_posix()
                if name not in found:
                    found[name] = file
                    unread.append(file)
    return found
