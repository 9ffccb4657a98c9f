"""A job's `pip` packages: finds the local files that they name, and describes them to Ray."""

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
    """Returns the requirements as lines, in which each local file is named by where `ship` has put it."""
    lines = _read(folder / sources.user_path(pip), []) if isinstance(pip, str) else _expand(pip, folder, [])
    return [_located(line, [base, folder], ship) for line, base in lines]


def runtime_env(job: Job) -> dict[str, Any]:
    if not job.pip:
        return {}
    return {"pip": list(map(_for_pip, job.pip)), "config": {"setup_timeout_seconds": SECONDS}}


def _for_pip(line: str) -> str:
    """pip runs in an empty folder, and expands variables but not `~`."""
    places = {
        f"{sources.SHIPPED}{FOLDER}/": f"${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{FOLDER}/",
        f"{sources.ON_NODE}~/": "${HOME}/",
        f"{sources.ON_NODE}/": "/",
    }
    return re.sub(rf"(?<!\S)(?:{'|'.join(map(re.escape, places))})", lambda found: places[found[0]], line)


def _expand(lines: list[str], base: Path, within: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yields each line with the folder of its file. A requirements file is replaced by its lines."""
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        included = _INCLUDE.fullmatch(line)
        file = included and _local(included[1], [base], line)
        if not file:
            yield line, base
        elif file.resolve() not in within:
            yield from _read(file, within)


def _read(file: Path, within: list[Path]) -> Iterator[tuple[str, Path]]:
    return _expand(read_text(file).replace("\\\n", " ").splitlines(), file.parent, [*within, file.resolve()])


def _located(line: str, bases: list[Path], ship: Ship) -> str:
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
    """Returns None for a URL, and for a path on the nodes, as an absolute one that is not here must be."""
    name = unquote(urlsplit(text).path) if text.startswith("file:") else text
    if "://" in name or "${" in name or name.startswith(sources.ON_NODE):
        return None
    paths = [base / sources.user_path(name) for base in bases]
    path = next(filter(Path.exists, paths), None)
    if path or name.startswith("/"):
        return path
    raise BadInput(
        f'pip has "{line}", but there is no {paths[0].absolute()}; '
        f'mend the path, or write "{sources.ON_NODE}/path" for one that lies on the nodes'
    )
