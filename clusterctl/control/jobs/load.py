"""Loads a job, and checks all that can be checked without a cluster."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clusterctl.common.config import keys, sources
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import override, validate
from clusterctl.common.runfolder import record
from clusterctl.common.runfolder.spec import Origin
from clusterctl.control.engines import JobEngine, engine_of
from clusterctl.control.jobs import inputs, pack
from clusterctl.control.ray import job_package
from clusterctl.errors import BadInput


@dataclass(frozen=True)
class LoadedJob:
    place: str  # names the job in messages: its file, or the run that it came from
    engine: JobEngine
    job_files: pack.JobFiles
    package: bytes
    settings: list[str]
    model: tuple[str, Path | None]  # as the user named it, and its folder on this machine
    problems: list[str]  # found in the job's files
    recalled: Path | None = None  # the local copy of the last attempt's files, for a resume with no job file
    warnings: list[str] = field(default_factory=list)  # about the job's files
    origins: dict[str, Origin] = field(default_factory=dict)  # of its `run:` sources, by key, once resolved
    like: str | None = None  # the ID of the run that it repeats

    @property
    def job(self) -> Job:
        """The job's settings, with each input spelled as the nodes will find it."""
        return self.job_files.job

    def with_job(self, job: Job) -> "LoadedJob":
        """Returns a copy that has the settings of `job`, and the same files."""
        return replace(self, job_files=replace(self.job_files, job=job))


def make(
    document: dict[str, Any],
    settings: Sequence[str],
    folder: Path,
    place: str,
    inputs_dir: str | None = None,
    ship: bool = True,
    engine: JobEngine | None = None,
    file: Path | None = None,
) -> LoadedJob:
    """Paths count from `folder`. Without `ship`, nothing is packed, and a missing file is no error.

    `file` is the job file, which goes with the job as it was written.
    """
    for setting in settings:
        override(document, setting)
    engine = engine or engine_of(document, place)
    job = validate(engine.model, document, f"{place} with --set" if settings else place)
    model, revision = (job.model.path, job.model.revision) if hasattr(job, "model") else ("", None)
    with about(place):
        _check_data(job)
        _check_revision(model, revision, folder)
        problems, warnings = inputs.check(job, folder)
        try:
            gathered = pack.gather(job, folder, inputs_dir)
        except BadInput as error:
            if ship:
                raise
            gathered, problems = pack.JobFiles(job), [str(error), *problems]
        if file and file.is_file():  # a pipe cannot be read twice
            gathered.files[record.JOB_FILE + file.name] = file
        package = job_package.archive(gathered.files) if ship else b""
    named = f"{model}@{revision}" if revision else model, inputs.local(model, folder)
    return LoadedJob(place, engine, gathered, package, list(settings), named, problems, None, warnings)


def _check_revision(model: str, revision: str | None, folder: Path) -> None:
    is_on_a_hub = sources.is_on_a_hub(model) and not inputs.local(model, folder)
    if revision and not is_on_a_hub:
        raise BadInput(f'model.revision is "{revision}", but {model} is not a hub\'s model; remove the key')
    if is_on_a_hub and "@" in model and model.count("/") < 2:
        name, _, asked = model.partition("@")
        raise BadInput(f'model.path is "{model}"; write "{name}", and model.revision = "{asked}"')


def _check_data(job: Job) -> None:
    for _, marker, source in keys.input_sources(job):
        if marker.kind == "data" and source.startswith(sources.RUN):
            raise BadInput(f'data names "{source}", but a run is a source of a model only; name a data file')


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    except OSError as error:
        raise BadInput(f"{place}: cannot read {error.filename}: {error.strerror}") from None
