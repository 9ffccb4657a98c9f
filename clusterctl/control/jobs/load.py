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
    """A job that has been validated on this machine, with the files that will be shipped with it."""

    place: str  # names the job in messages: its file, or the run that it came from
    engine: JobEngine
    job_files: pack.JobFiles
    package: bytes  # the archive of the shipped files, for Ray
    settings: list[str]  # the --set options, as KEY=VALUE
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
    """Applies --set options to a job's TOML document, validates it, and gathers the job's files.

    Relative paths start at `folder`, and `place` names the job in messages. Without `ship`, nothing is
    packed, and a missing file becomes a problem of the job instead of an error. `file` is the job file, which
    is shipped as it was written.
    """
    for setting in settings:
        override(document, setting)
    engine = engine or engine_of(document, place)
    job = validate(engine.model, document, f"{place} with --set" if settings else place)
    model = job.model.path if hasattr(job, "model") else ""
    revision = job.model.revision if hasattr(job, "model") else None
    with about(place):
        _check_data(job)
        _check_revision(model, revision, folder)
        problems, warnings = inputs.check(job, folder)
        try:
            job_files = pack.gather(job, folder, inputs_dir)
        except BadInput as error:
            if ship:
                raise
            job_files = pack.JobFiles(job)
            problems = [str(error), *problems]
        if file and file.is_file():  # a pipe cannot be read twice
            job_files.files[record.JOB_FILE + file.name] = file
        package = job_package.archive(job_files.files) if ship else b""

    model_name = f"{model}@{revision}" if revision else model
    return LoadedJob(
        place=place,
        engine=engine,
        job_files=job_files,
        package=package,
        settings=list(settings),
        model=(model_name, inputs.local(model, folder)),
        problems=problems,
        warnings=warnings,
    )


def _check_revision(model: str, revision: str | None, folder: Path) -> None:
    """Refuses `model.revision` for a model that is not on a hub, and a revision written into `model.path`."""
    is_on_a_hub = sources.is_on_a_hub(model) and not inputs.local(model, folder)
    if revision and not is_on_a_hub:
        raise BadInput(f'model.revision is "{revision}", but {model} is not a hub\'s model; remove the key')
    if is_on_a_hub and "@" in model and model.count("/") < 2:
        name, _, asked = model.partition("@")
        raise BadInput(f'model.path is "{model}"; write "{name}", and model.revision = "{asked}"')


def _check_data(job: Job) -> None:
    """Refuses a data source of the form `run:ID`, which can only name a model."""
    for _, marker, source in keys.input_sources(job):
        if marker.kind == "data" and source.startswith(sources.RUN):
            raise BadInput(f'data names "{source}", but a run is a source of a model only; name a data file')


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    """Prefixes each BadInput raised in the block with `place`, and turns an OSError into a BadInput."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    except OSError as error:
        raise BadInput(f"{place}: cannot read {error.filename}: {error.strerror}") from None
