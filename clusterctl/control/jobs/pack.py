"""Gathers what travels with a job: our own code, the working folder, the reward file and local data."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pathspec

from clusterctl.common.config import keys, sources
from clusterctl.common.config.job import Job
from clusterctl.control.jobs import credentials, inputs, packages, reward_files
from clusterctl.control.jobs.content_names import version_of
from clusterctl.control.ray.job_package import Files, our_code
from clusterctl.errors import BadInput
from clusterctl.node.files.inbox import sha256
from clusterctl.node.runs import run_models

BULK_BYTES = 30 << 20  # an input above this goes over SSH, where there is any
NEVER = [".git", ".venv", "venv", "__pycache__"]
FILE_ENDINGS = {".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".gz", ".xlsx", ".py"}

InputValue = str | list[str] | dict[str, str]  # one source, several, or several with names


@dataclass
class JobFiles:
    job: Job  # with its sources spelt as common/config/sources.py says
    inputs_dir: str | None = None
    files: Files = field(default_factory=dict)
    bulk: dict[str, Path | Files] = field(default_factory=dict)  # too large for Ray, by path on the nodes
    notes: list[str] = field(default_factory=list)


def gather(job: Job, folder: Path, inputs_dir: str | None = None) -> JobFiles:
    """Find what `job` names, counting paths from `folder`."""
    gathered = JobFiles(job.model_copy(deep=True), inputs_dir)
    if job.working_dir:
        root = folder / sources.user_path(job.working_dir)
        if not root.is_dir():
            raise BadInput(f'working_dir is "{job.working_dir}", but {root} is not a folder; check the path')
        root = root.resolve()
        shipped = credentials.without(_walk(root, _ignores_above(root)), root, "working_dir", gathered.notes)
        gathered.files |= {file.relative_to(root).as_posix(): file for file in shipped}
        gathered.job.working_dir = "."
    if job.pip:
        gathered.job.pip = packages.resolve(job.pip, folder, functools.partial(_package, gathered))
    for key, marker in keys.marked(type(job), keys.NamesInput).items():
        value = keys.value_at(job, key)
        if value:
            keys.set_value(gathered.job, key, _gather_input(key, marker, value, folder, gathered))
    gathered.files |= our_code()
    return gathered


def _gather_input(
    key: str, marker: keys.NamesInput, value: InputValue, folder: Path, gathered: JobFiles
) -> InputValue:
    """Adds the files of one key to `gathered`, and returns the key's value as the nodes must spell it."""

    def spell(place: str, source: str) -> str:
        path = marker.path_in(source)
        return _source(place, path, folder, gathered) + source.removeprefix(path)

    if isinstance(value, list):
        return [spell(f"{key}.{number}", source) for number, source in enumerate(value, 1)]
    if isinstance(value, dict):
        return {name: spell(f"{key}.{name}", source) for name, source in value.items()}
    return spell(key, value)


def _package(gathered: JobFiles, path: Path) -> str:
    """The place holds a digest of the content, since Ray reuses what it has installed for the same lines."""
    name = re.sub(r"[^\w.+!-]", "_", path.resolve().name if path.is_dir() else path.name)
    listed = sorted(path.iterdir()) if path.is_dir() else []
    within = {file.name: file for file in listed if file.name.endswith(packages.ARCHIVES) and file.is_file()}
    found = {f"{name}/{inner}": file for inner, file in within.items()} if path.is_dir() else {name: path}
    if not found:
        raise BadInput(f"pip names {path.absolute()}, which holds no wheel or source archive; check the path")
    version = hashlib.sha256(repr([(at, sha256(file)) for at, file in found.items()]).encode()).hexdigest()[
        :12
    ]
    if gathered.inputs_dir and sum(file.stat().st_size for file in found.values()) > BULK_BYTES:
        remote = f"{gathered.inputs_dir}/{version}/{name}"
        gathered.bulk[remote] = within or path
        gathered.notes.append(f"pip: {name}, copied to {remote} on the nodes")
        return sources.ON_NODE + remote
    gathered.files |= {f"{packages.FOLDER}/{version}/{at}": file for at, file in found.items()}
    gathered.notes.append(f"pip: {name}, shipped")
    return f"{sources.SHIPPED}{packages.FOLDER}/{version}/{name}"


def _source(key: str, text: str, folder: Path, gathered: JobFiles) -> str:
    if text.startswith(sources.ON_NODE):
        gathered.notes.append(f"{key}: {text.removeprefix(sources.ON_NODE)} on the nodes")
        return text
    if text.startswith("run:"):  # `submit` resolves it
        return text
    path = folder / sources.user_path(text)
    if not inputs.local(text, folder):
        if text.startswith((".", "/", "~")) or path.suffix.lower() in FILE_ENDINGS or text.count("/") > 1:
            raise BadInput(
                f'{key} is "{text}", but there is no {path.absolute()}; '
                f'mend the path, or write "{sources.ON_NODE}/path" for one that lies on the nodes'
            )
        gathered.notes.append(f"{key}: {text} from the hub")
        return text
    target = f"inputs/{key}/{path.resolve().name if path.is_dir() else path.name}"
    if path.is_dir():
        shipped = credentials.without(_walk(path, None), path, key, gathered.notes)
        found = {f"{target}/{file.relative_to(path).as_posix()}": file for file in shipped}
        if key == "model.path" and (adapter := run_models.adapter_of(path)):  # it may lie beside the model
            found |= {f"{target}/{adapter.name}/{file.name}": file for file in adapter.glob("adapter_*")}
    else:
        beside = _beside(key, path, gathered) if path.suffix == ".py" else [path] * path.is_file()
        found = {f"inputs/{key}/{file.relative_to(path.parent).as_posix()}": file for file in beside}
    if not found:
        raise BadInput(f'{key} is "{text}", but {path.absolute()} holds no file; check the path')
    size = sum(file.stat().st_size for file in found.values())
    if gathered.inputs_dir and path.suffix != ".py" and size > BULK_BYTES:
        version = version_of(
            text, {name.removeprefix(f"inputs/{key}/"): file for name, file in found.items()}
        )
        remote = f"{gathered.inputs_dir}/{version}/{Path(target).name}"
        within = {name.removeprefix(f"{target}/"): file for name, file in found.items()}
        gathered.bulk[remote] = within if path.is_dir() else path
        gathered.notes.append(f"{key}: {text}, copied to {remote} on the nodes")
        return sources.ON_NODE + remote
    gathered.files |= found
    gathered.notes.append(f"{key}: {text}, shipped")
    return sources.SHIPPED + target


def _beside(key: str, reward: Path, gathered: JobFiles) -> list[Path]:
    shipped = [file for name, file in gathered.files.items() if name.startswith("inputs/")]
    for bulk in gathered.bulk.values():
        shipped += [bulk] if isinstance(bulk, Path) else bulk.values()
    ignores = functools.cache(_ignores)

    def is_ignored(path: Path) -> bool:
        path = path.absolute()
        return _is_ignored(path, ((folder, ignores(folder)) for folder in _folders_above(path)))

    files, left_out = reward_files.beside(
        reward,
        {file.resolve() for file in shipped},
        lambda entry: _walk(entry, None) if entry.is_dir() else iter([entry] * entry.is_file()),
        lambda path: path.name in NEVER or is_ignored(path),
    )
    if left_out:
        gathered.notes.append(f"{key}: too large to go with it unnamed: {', '.join(left_out[:8])}")
    return credentials.without(files, reward.parent, key, gathered.notes)


def _ignores(folder: Path) -> pathspec.PathSpec:
    lists = [file for file in (folder / ".gitignore", folder / ".rayignore") if file.is_file()]
    lines = [line for file in lists for line in file.read_text("utf-8-sig", "replace").splitlines()]
    return pathspec.GitIgnoreSpec.from_lines(lines)


def _folders_above(path: Path) -> Iterator[Path]:
    """Yields the path's parents, nearest first, up to its repository's root if it has one."""
    for folder in path.parents:
        yield folder
        if (folder / ".git").exists():
            return


def _ignores_above(folder: Path) -> list[tuple[Path, pathspec.PathSpec]]:
    """Returns the lists of the folder's repository, nearest first; or none if they name the folder itself."""
    folders = [*_folders_above(folder)]
    if (folder / ".git").exists() or not any((above / ".git").exists() for above in folders):
        return []
    found = [(above, _ignores(above)) for above in folders]
    return [] if _is_ignored(folder, found) else found


def _is_ignored(entry: Path, ignores: Iterable[tuple[Path, pathspec.PathSpec]]) -> bool:
    ending = "/" if entry.is_dir() else ""
    checks = (spec.check_file(f"{entry.relative_to(base)}{ending}") for base, spec in ignores)
    return next((check.include for check in checks if check.include is not None), False)


def _walk(folder: Path, ignores: list[tuple[Path, pathspec.PathSpec]] | None) -> Iterator[Path]:
    """Yields the files below `folder`. Unless `ignores` is None, it obeys .gitignore and .rayignore."""
    if ignores is not None:
        ignores = [(folder, _ignores(folder)), *ignores]
    for entry in sorted(folder.iterdir()):
        if entry.name in NEVER or _is_ignored(entry, ignores or []):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not any(entry.samefile(above) for above in entry.parents):
            yield from _walk(entry, ignores)
