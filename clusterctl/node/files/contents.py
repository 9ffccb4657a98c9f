"""Identifies a job's model, data or code by a digest of its files, wherever the files are stored."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypedDict

from . import digests

# The kinds of input that a job has.
MODEL = "model"
DATA = "data"
CODE = "code"
# Patterns for a model's weight files. As in a model loader, the first pattern that matches any file is used.
_WEIGHTS = (r"model\b[^/]*\.safetensors", r"[^/]*\.safetensors", r"pytorch_model\b[^/]*\.bin", r"[^/]*\.bin")
_SETTINGS = r"(?!score\.json)[^/]*\.(json|jinja|model|tiktoken|py)|(vocab|merges)\.txt|adapter/[^/]*\.json"
_ADAPTER = r"adapter/adapter_model\.\w+|nf4/base\.safetensors"  # LoRA's weights, and its base in 4 bits
_LEFT_BY_TOOLS = re.compile(r"\..*|__pycache__|cache-\w+\.arrow")
_IMPORT = re.compile(r"^\s*(?:from|import) ([\w., ]+)", re.MULTILINE)


class Content(TypedDict, total=False):
    """The digests that identify one input of a job: a model, a data set or code."""

    digest: str  # the SHA-256 of a single file, or else `digests.combined` of the files that count
    weights: str  # `digests.combined` of a model's weight files alone


def counted(names: Iterable[str], kind: str) -> list[str]:
    """Selects the file names that count towards an input's digest, which are those that a job reads.

    Hidden files and caches never count. The name "" stands for an input that is a single file.
    """
    visible = [name for name in names if not _is_left_by_tools(name)]
    if kind != MODEL:
        return visible
    settings = [name for name in visible if re.fullmatch(_SETTINGS, name)]
    return settings + weights_among(visible)


def _is_left_by_tools(name: str) -> bool:
    """True if any part of this relative path is hidden, or is a cache of Python or of `datasets`."""
    return any(_LEFT_BY_TOOLS.fullmatch(part) for part in name.split("/"))


def weights_among(names: Iterable[str]) -> list[str]:
    """Selects the weight files among a model's file names, including those of a LoRA adapter."""
    names = list(names)
    adapter = [name for name in names if re.fullmatch(_ADAPTER, name)]
    for pattern in _WEIGHTS:
        weights = [name for name in names if re.fullmatch(pattern, name)]
        if weights:
            return weights + adapter
    return adapter


def of_digests(by_name: Mapping[str, str], kind: str) -> Content:
    """Combines the digests of an input's files into its `Content`, which is empty if no file counts."""
    found = {name: by_name[name] for name in counted(by_name, kind)}
    if not found:
        return {}

    content = Content(digest=found.get("") or digests.combined(found))
    weights = weights_among(found) if kind == MODEL else []
    if weights:
        content["weights"] = digests.combined({name: found[name] for name in weights})
    return content


def of_files(files: Mapping[str, Path], kind: str) -> Content:
    """Hashes the files of a model, data set or code, and returns the digests that identify it."""
    by_name = {name: digests.sha256(files[name]) for name in counted(files, kind)}
    return of_digests(by_name, kind)


def files_of(path: Path, kind: str) -> dict[str, Path]:
    """Returns the files of the input at `path`, by name. Code includes the modules it imports from its
    folder.
    """
    if path.is_file():
        return _with_imports(path) if kind == CODE else {"": path}
    below = _below(path, 2 if kind == MODEL else None)
    return {name: below[name] for name in counted(below, kind)}


def measure(path: str, places: Mapping[str, list[str]]) -> dict[str, Content]:
    """Computes the content digests of several inputs of a job. An input that cannot be read is left out.

    `places` maps each key of the result to a pair: the input's path, relative to `path`, and its kind.
    """
    found = {}
    for key, (place, kind) in places.items():
        with contextlib.suppress(OSError):
            files = files_of(_at(path, place), kind)
            content = of_files(files, kind)
            if content:
                found[key] = content
    return found


def exists(path: str, place: str) -> bool:
    """True if `place` exists. A relative `place` is taken from the folder `path`."""
    return os.access(_at(path, place), os.F_OK)


def file_digests(path: str) -> dict[str, str]:
    """Returns the digest of every file below `path` that can be read."""
    found = {}
    for name, file in _below(Path(path).expanduser()).items():
        with contextlib.suppress(OSError):
            found[name] = digests.sha256(file)
    return found


def _at(path: str, place: str) -> Path:
    """Joins `path` and `place`, expanding `~` in both. Unlike Path.expanduser, it accepts ~data.csv."""
    return Path(os.path.expanduser(path), os.path.expanduser(place))  # noqa: PTH111


def _below(folder: Path, levels: int | None = None) -> dict[str, Path]:
    """Returns the files below `folder` by relative name, at most `levels` deep.

    Symbolic links are followed, since a hub's cache is made of them, except links to a parent folder.
    """
    if not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):
        return {}

    found = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_file():
            found[entry.name] = entry
        elif levels != 1 and entry.is_dir() and not any(entry.samefile(above) for above in entry.parents):
            inner = _below(entry, levels - 1 if levels else levels)
            found.update({f"{entry.name}/{name}": file for name, file in inner.items()})
    return found


def _with_imports(main: Path) -> dict[str, Path]:
    """Returns a Python file and all that it imports from its own folder, directly or not, by name."""
    found = {main.name: main}
    unread = [main]
    while unread:
        source = unread.pop().read_text("utf-8", "replace")
        imported = " ".join(_IMPORT.findall(source))
        for module in set(re.findall(r"\w+", imported)):
            for file in [*main.parent.glob(f"{module}.py"), *main.parent.glob(f"{module}/**/*.py")]:
                name = file.relative_to(main.parent).as_posix()
                if name not in found:
                    found[name] = file
                    unread.append(file)
    return found
