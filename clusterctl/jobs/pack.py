"""Gathers what travels with a job: our own code, the working folder, the reward file and local data."""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pathspec

import clusterctl
from clusterctl.config import sources
from clusterctl.config.job import Job
from clusterctl.config.load import read_text
from clusterctl.errors import BadInput

MAX_BYTES = 100 << 20  # Ray's limit for an upload, which no setting lifts
BULK_BYTES = 30 << 20  # an input above this goes over SSH, where there is any
TRAVELLING = ("__init__.py", "errors.py", "config", "node", "runner", "trainer", "rewards", "bridge")
NEVER = [".git", ".venv", "venv", "__pycache__"]
FILE_ENDINGS = {".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".gz", ".xlsx", ".py"}
SOURCE_KEYS = [
    ("model", "path"),
    ("data", "train"),
    ("data", "eval"),
    ("reward", "model"),
    ("reward", "function"),
]

Files = dict[str, Path]  # by their names in the archive


@dataclass
class Shipment:
    job: Job  # with its sources spelt as config/sources.py says
    inputs_dir: str | None = None
    files: Files = field(default_factory=dict)
    bulk: dict[str, Path | Files] = field(default_factory=dict)  # too large for Ray, by path on the nodes
    notes: list[str] = field(default_factory=list)


def gather(job: Job, folder: Path, inputs_dir: str | None = None) -> Shipment:
    """Find what `job` names, counting paths from `folder`."""
    shipment = Shipment(job.model_copy(deep=True), inputs_dir)
    if job.working_dir:
        root = folder / sources.user_path(job.working_dir)
        if not root.is_dir():
            raise BadInput(f'working_dir is "{job.working_dir}", but {root} is not a folder; check the path')
        shipment.files |= {file.relative_to(root).as_posix(): file for file in _walk(root, [])}
        shipment.job.working_dir = "."
    if isinstance(job.pip, str):
        shipment.job.pip = _requirements(folder / sources.user_path(job.pip), [])
    for table, key in SOURCE_KEYS:
        section = getattr(shipment.job, table, None)
        if text := getattr(section, key, None):
            place, _, function = text.rpartition(":") if key == "function" else (text, "", "")
            spelt = _source(f"{table}.{key}", place, folder, shipment)
            setattr(section, key, f"{spelt}:{function}" if function else spelt)
    shipment.files |= our_code()
    return shipment


def _requirements(file: Path, within: list[Path]) -> list[str]:
    """The lines of a requirements file, with those of the files that it includes."""
    lines: list[str] = []
    for line in read_text(file).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if not (included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line)):
            lines += [line] if line else []
        elif file.resolve() not in within:
            lines += _requirements(file.parent / included[1], [*within, file.resolve()])
    return lines


def _source(key: str, text: str, folder: Path, shipment: Shipment) -> str:
    if text.startswith(sources.ON_NODE):
        shipment.notes.append(f"{key}: {text.removeprefix(sources.ON_NODE)} on the nodes")
        return text
    path = folder / sources.user_path(text)
    if not os.path.exists(path):  # noqa: PTH110  (a name that is too long is missing)
        if text.startswith((".", "/", "~")) or path.suffix.lower() in FILE_ENDINGS or text.count("/") > 1:
            raise BadInput(
                f'{key} is "{text}", but there is no {path.absolute()}; '
                f'mend the path, or write "{sources.ON_NODE}/path" for one that lies on the nodes'
            )
        shipment.notes.append(f"{key}: {text} from the hub")
        return text
    target = f"inputs/{key}/{path.resolve().name if path.is_dir() else path.name}"
    if path.is_dir():
        found = {f"{target}/{file.relative_to(path).as_posix()}": file for file in _walk(path, None)}
    else:  # a reward file may import those beside it
        beside = path.parent.glob("*.py") if path.suffix == ".py" else [path]
        found = {f"inputs/{key}/{file.name}": file for file in beside if file.is_file()}
    if not found:
        raise BadInput(f'{key} is "{text}", but {path.absolute()} holds no file; check the path')
    facts = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in found.items()]
    if shipment.inputs_dir and path.suffix != ".py" and sum(size for _, size, _ in facts) > BULK_BYTES:
        version = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]  # a queued job keeps its own
        remote = f"{shipment.inputs_dir}/{version}/{Path(target).name}"
        within = {name.removeprefix(f"{target}/"): file for name, file in found.items()}
        shipment.bulk[remote] = within if path.is_dir() else path
        shipment.notes.append(f"{key}: {text}, copied to {remote} on the nodes")
        return sources.ON_NODE + remote
    shipment.files |= found
    shipment.notes.append(f"{key}: {text}, shipped")
    return sources.SHIPPED + target


def _walk(folder: Path, ignores: list[tuple[Path, pathspec.PathSpec]] | None) -> Iterator[Path]:
    """Files below `folder`. Unless `ignores` is None, those that an ignore file names are left out."""
    if ignores is not None:
        lists = [file for file in (folder / ".gitignore", folder / ".rayignore") if file.is_file()]
        lines = [line for file in lists for line in file.read_text("utf-8-sig", "replace").splitlines()]
        ignores = [(folder, pathspec.GitIgnoreSpec.from_lines(lines)), *ignores]
    for entry in sorted(folder.iterdir()):
        ending = "/" if entry.is_dir() else ""
        verdicts = (
            spec.check_file(f"{entry.relative_to(base)}{ending}").include for base, spec in ignores or []
        )
        if entry.name in NEVER or next((verdict for verdict in verdicts if verdict is not None), False):
            continue
        if entry.is_file():
            yield entry
        elif ending and not any(entry.samefile(above) for above in entry.parents):
            yield from _walk(entry, ignores)


def our_code() -> Files:
    root = Path(clusterctl.__file__).parent
    found = (file for file in root.rglob("*.py") if file.relative_to(root).parts[0] in TRAVELLING)
    return {file.relative_to(root.parent).as_posix(): file for file in found}


def archive(files: Files) -> bytes:
    """The same files give the same bytes, so Ray is sent each archive once."""
    sizes = {name: file.stat().st_size for name, file in files.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        for name in sorted(files):
            if sizes[name] > 5 * MAX_BYTES:
                raise _too_large(files, sizes)
            if re.search("[\udc80-\udcff]", name):
                raise BadInput(f"the name of {os.fsencode(files[name])!r} is not UTF-8; rename the file")
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if os.access(files[name], os.X_OK) else 0o100644) << 16
            package.writestr(entry, files[name].read_bytes(), zipfile.ZIP_DEFLATED, 1)
            if buffer.tell() > MAX_BYTES - (1 << 20):
                raise _too_large(files, sizes)
    return buffer.getvalue()


def _too_large(files: Files, sizes: dict[str, int]) -> BadInput:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    listing = "".join(f"\n  {sizes[name] / 2**20:8.1f} MiB  {files[name]}" for name in largest)
    return BadInput(
        f"the job's files pack to more than Ray's limit of {MAX_BYTES >> 20} MiB. Put the large ones on the "
        f'nodes and name them as "{sources.ON_NODE}/path", or list them in .rayignore. '
        f"The largest:{listing}"
    )
