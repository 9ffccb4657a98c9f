"""Gathers the files that are shipped with a job: our own code, the working folder, user code and data."""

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
    """A job together with the local files that must reach the cluster for it.

    `files` go into the job's Ray package. `bulk` holds the large inputs, which are copied over SSH into
    `inputs_dir`. `notes` tell the user where each input comes from.
    """

    job: Job  # with its sources spelt as common/config/sources.py says
    inputs_dir: str | None = None
    files: Files = field(default_factory=dict)
    bulk: dict[str, Path | Files] = field(default_factory=dict)  # too large for Ray, by path on the nodes
    notes: list[str] = field(default_factory=list)


def gather(job: Job, folder: Path, inputs_dir: str | None = None) -> JobFiles:
    """Collects the local files that a job names, and rewrites its paths to where the nodes will find them.

    Relative paths start at `folder`. With `inputs_dir`, large inputs are set aside to be sent over SSH.
    """
    job_files = JobFiles(job.model_copy(deep=True), inputs_dir)
    if job.working_dir:
        root = folder / sources.user_path(job.working_dir)
        if not root.is_dir():
            raise BadInput(f'working_dir is "{job.working_dir}", but {root} is not a folder; check the path')
        root = root.resolve()
        shipped = credentials.without(_walk(root, _ignores_above(root)), root, "working_dir", job_files.notes)
        job_files.files |= {file.relative_to(root).as_posix(): file for file in shipped}
        job_files.job.working_dir = "."
    if job.pip:
        job_files.job.pip = packages.resolve(job.pip, folder, functools.partial(_package, job_files))
    for key, marker in keys.marked(type(job), keys.NamesInput).items():
        value = keys.value_at(job, key)
        if value:
            keys.set_value(job_files.job, key, _gather_input(key, marker, value, folder, job_files))
    job_files.files |= our_code()
    return job_files


def _gather_input(
    key: str, marker: keys.NamesInput, value: InputValue, folder: Path, job_files: JobFiles
) -> InputValue:
    """Adds the files of one key to `job_files`, and returns the key's value as the nodes must spell it."""

    def spell(place: str, source: str) -> str:
        path = marker.path_in(source)
        return _source(place, path, folder, job_files) + source.removeprefix(path)

    if isinstance(value, list):
        return [spell(f"{key}.{number}", source) for number, source in enumerate(value, 1)]
    if isinstance(value, dict):
        return {name: spell(f"{key}.{name}", source) for name, source in value.items()}
    return spell(key, value)


def _package(job_files: JobFiles, path: Path) -> str:
    """Adds a local wheel, or a folder of wheels, to the job's files, and returns its location for pip.

    The location contains a digest of the content, because Ray reuses an installation whose requirement lines
    are unchanged.
    """
    name = re.sub(r"[^\w.+!-]", "_", path.resolve().name if path.is_dir() else path.name)
    archives = {}
    if path.is_dir():
        for file in sorted(path.iterdir()):
            if file.name.endswith(packages.ARCHIVES) and file.is_file():
                archives[file.name] = file
        found = {f"{name}/{inner}": file for inner, file in archives.items()}
    else:
        found = {name: path}
    if not found:
        raise BadInput(f"pip names {path.absolute()}, which holds no wheel or source archive; check the path")

    digests = [(inner, sha256(file)) for inner, file in found.items()]
    version = hashlib.sha256(repr(digests).encode()).hexdigest()[:12]
    if job_files.inputs_dir and sum(file.stat().st_size for file in found.values()) > BULK_BYTES:
        remote = f"{job_files.inputs_dir}/{version}/{name}"
        job_files.bulk[remote] = archives or path
        job_files.notes.append(f"pip: {name}, copied to {remote} on the nodes")
        return sources.ON_NODE + remote

    job_files.files |= {f"{packages.FOLDER}/{version}/{inner}": file for inner, file in found.items()}
    job_files.notes.append(f"pip: {name}, shipped")
    return f"{sources.SHIPPED}{packages.FOLDER}/{version}/{name}"


def _source(key: str, text: str, folder: Path, job_files: JobFiles) -> str:
    """Adds the files of one input, if it is local, and returns the input's name as the nodes
    must spell it.
    """
    if text.startswith(sources.ON_NODE):
        job_files.notes.append(f"{key}: {text.removeprefix(sources.ON_NODE)} on the nodes")
        return text
    if text.startswith("run:"):  # `submit` resolves it
        return text
    path = folder / sources.user_path(text)
    if not inputs.local(text, folder):
        if text.startswith((".", "/", "~")) or path.suffix.lower() in FILE_ENDINGS or text.count("/") > 1:
            raise BadInput(
                f'{key} is "{text}", but there is no {path.absolute()}; '
                f'correct the path, or write "{sources.ON_NODE}/path" for a file that is on the nodes'
            )
        job_files.notes.append(f"{key}: {text} from the hub")
        return text

    target = f"inputs/{key}/{path.resolve().name if path.is_dir() else path.name}"
    if path.is_dir():
        shipped = credentials.without(_walk(path, None), path, key, job_files.notes)
        found = {f"{target}/{file.relative_to(path).as_posix()}": file for file in shipped}
        adapter = run_models.adapter_of(path) if key == "model.path" else None
        if adapter:  # a LoRA adapter may lie beside the model's folder
            found |= {f"{target}/{adapter.name}/{file.name}": file for file in adapter.glob("adapter_*")}
    else:
        beside = _beside(key, path, job_files) if path.suffix == ".py" else _if_file(path)
        found = {f"inputs/{key}/{file.relative_to(path.parent).as_posix()}": file for file in beside}
    if not found:
        raise BadInput(f'{key} is "{text}", but {path.absolute()} holds no file; check the path')

    size = sum(file.stat().st_size for file in found.values())
    if job_files.inputs_dir and path.suffix != ".py" and size > BULK_BYTES:
        version = version_of(
            text, {name.removeprefix(f"inputs/{key}/"): file for name, file in found.items()}
        )
        remote = f"{job_files.inputs_dir}/{version}/{Path(target).name}"
        within = {name.removeprefix(f"{target}/"): file for name, file in found.items()}
        job_files.bulk[remote] = within if path.is_dir() else path
        job_files.notes.append(f"{key}: {text}, copied to {remote} on the nodes")
        return sources.ON_NODE + remote
    job_files.files |= found
    job_files.notes.append(f"{key}: {text}, shipped")
    return sources.SHIPPED + target


def _if_file(path: Path) -> list[Path]:
    """Returns `[path]` for a regular file, and an empty list for anything else."""
    return [path] if path.is_file() else []


def _beside(key: str, reward: Path, job_files: JobFiles) -> list[Path]:
    """Returns the files to ship for a user's Python file: the file itself, and those of its folder it may
    need.
    """
    shipped = [file for name, file in job_files.files.items() if name.startswith("inputs/")]
    for bulk in job_files.bulk.values():
        shipped += [bulk] if isinstance(bulk, Path) else bulk.values()
    ignores = functools.cache(_ignores)

    def is_ignored(path: Path) -> bool:
        path = path.absolute()
        return _is_ignored(path, ((folder, ignores(folder)) for folder in _folders_above(path)))

    files, left_out = reward_files.beside(
        reward,
        {file.resolve() for file in shipped},
        lambda entry: _walk(entry, None) if entry.is_dir() else iter(_if_file(entry)),
        lambda path: path.name in NEVER or is_ignored(path),
    )
    if left_out:
        names = ", ".join(left_out[:8])
        job_files.notes.append(
            f"{key}: not shipped, since they are large and the code does not name them: {names}"
        )
    return credentials.without(files, reward.parent, key, job_files.notes)


def _ignores(folder: Path) -> pathspec.PathSpec:
    """Returns the patterns of a folder's .gitignore and .rayignore."""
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
    """Returns the ignore patterns of the folders above `folder` in its git repository, the nearest first.

    Returns none if those patterns ignore `folder` itself, since the user has asked for that folder.
    """
    folders = [*_folders_above(folder)]
    if (folder / ".git").exists() or not any((above / ".git").exists() for above in folders):
        return []
    found = [(above, _ignores(above)) for above in folders]
    return [] if _is_ignored(folder, found) else found


def _is_ignored(entry: Path, ignores: Iterable[tuple[Path, pathspec.PathSpec]]) -> bool:
    """Whether a path is ignored. The nearest folder with a matching pattern decides, as in git."""
    ending = "/" if entry.is_dir() else ""
    for base, spec in ignores:
        match = spec.check_file(f"{entry.relative_to(base)}{ending}")
        if match.include is not None:
            return match.include
    return False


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
