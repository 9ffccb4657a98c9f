"""Handles a job's `pip` key: finds the local files that its requirements name, and describes them to Ray."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from clusterctl.common.config import sources
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import read_text
from clusterctl.errors import BadInput

SECONDS = 1800  # for Ray to copy the runtime and install into the copy; its default is 600
FOLDER = "inputs/pip"  # among the job's files
ARCHIVES = (".whl", ".tar.gz", ".zip")

_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")
# Each finds the `path` in one kind of line.
_OPTION = re.compile(r"(?P<option>-f|--find-links|-c|--constraint)[\s=]*(?P<path>.+)")
_NAMED = r"(?:[\w.-]+\s*(?P<extras>\[[^\]]*\])?\s*@\s*)?"
_ARCHIVE = re.compile(rf"(?!-){_NAMED}(?P<path>.+?\.(?:whl|tar\.gz|zip))(?:#\S*)?(?P<rest>[\[\s;].*)?")
_PROJECT = re.compile(rf"(?:-e|--editable)?[\s=]*{_NAMED}(?P<path>\.[^\[;]*|[\w-]+/[^\[;]*)(?P<rest>.*)")

Ship = Callable[[Path], str]  # takes a file, or a folder of archives, and returns its place for the job


def resolve(pip: list[str] | str, folder: Path, ship: Ship) -> list[str]:
    """Returns the job's pip requirements as lines, with each local file replaced by its shipped location.

    `pip` is a list of requirements, or the path of a requirements file.
    """
    lines = _read(folder / sources.user_path(pip), []) if isinstance(pip, str) else _expand(pip, folder, [])
    return [_located(line, [base, folder], ship) for line, base in lines]


def runtime_env(job: Job) -> dict[str, Any]:
    """Returns the part of Ray's runtime environment that installs the job's pip packages."""
    if not job.pip:
        return {}
    return {"pip": list(map(_for_pip, job.pip)), "config": {"setup_timeout_seconds": SECONDS}}


def _for_pip(line: str) -> str:
    """Rewrites the shipped and `node:` paths in a requirement line to paths that pip can open on a node.

    There pip runs in an empty folder, and it expands variables but not `~`.
    """
    places = {
        f"{sources.SHIPPED}{FOLDER}/": f"${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{FOLDER}/",
        f"{sources.ON_NODE}~/": "${HOME}/",
        f"{sources.ON_NODE}/": "/",
    }
    any_prefix = "|".join(re.escape(prefix) for prefix in places)
    return re.sub(rf"(?<!\S)(?:{any_prefix})", lambda found: places[found[0]], line)


def _expand(lines: list[str], base: Path, within: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yields each requirement with the folder that its paths start at, and follows `-r FILE` lines.

    `within` lists the files that are being read, so that a file which includes itself is read only once.
    """
    for written in lines:
        line = re.sub(r"(^|\s)#.*", "", written).strip()
        if not line:
            continue
        included = _INCLUDE.fullmatch(line)
        file = _local(included[1], [base], line) if included else None
        if not file:
            yield line, base
        elif file.resolve() not in within:
            yield from _read(file, within)


def _read(file: Path, within: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yields the requirements of a requirements file, each with the folder that its paths start at."""
    lines = read_text(file).replace("\\\n", " ").splitlines()
    return _expand(lines, file.parent, [*within, file.resolve()])


def _located(line: str, bases: list[Path], ship: Ship) -> str:
    """Ships the local file that a requirement line names, if any, and returns the line with the new path."""
    found = _OPTION.fullmatch(line)
    if found:
        path = _local(found["path"], bases, line)
        return f"{found['option']} {ship(path)}" if path else line
    found = _ARCHIVE.fullmatch(line)
    if found:
        path = _local(found["path"], bases, line)
        place = ship(path) if path else found["path"]
        named = path or place.startswith(sources.ON_NODE)
        return f"{place}{found['extras'] or ''}{found['rest'] or ''}" if named else line
    found = _PROJECT.fullmatch(line)
    if found:
        build = f"pip wheel --no-deps {found['path'].strip()}"
        raise BadInput(f'pip has "{line}", which is a folder; run `{build}`, and name the wheel')
    return line


def _local(text: str, bases: list[Path], line: str) -> Path | None:
    """Finds the local file that a requirement names, looking in each of `bases`.

    Returns None for a URL and for a path on the nodes. An absolute path that does not exist here is taken to
    be on the nodes, and a missing relative path is an error.
    """
    name = unquote(urlsplit(text).path) if text.startswith("file:") else text
    if "://" in name or "${" in name or name.startswith(sources.ON_NODE):
        return None
    paths = [base / sources.user_path(name) for base in bases]
    path = next(filter(Path.exists, paths), None)
    if path or name.startswith("/"):
        return path
    raise BadInput(
        f'pip has "{line}", but there is no {paths[0].absolute()}; '
        f'correct the path, or write "{sources.ON_NODE}/path" for a file that is on the nodes'
    )
