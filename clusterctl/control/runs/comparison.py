"""Reads the settings and files of a run's attempts, and compares two attempts or two runs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from clusterctl.common.config import job_classes
from clusterctl.common.config.keys import flatten, with_added_keys
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.record import Record
from clusterctl.common.runfolder.redact import without_passwords
from clusterctl.control.runs.store import DamagedFile, Store, read_json
from clusterctl.errors import Error
from clusterctl.node.files import contents, file_io
from clusterctl.runner.record import attempts

FileHashes = dict[str, str]  # by the name of a shipped file
FILES_SHOWN = 10
TRAINER_FILES_SHOWN = 3


@dataclass(frozen=True)
class Provenance:
    """Everything that one attempt of a run was made from: its settings, its files and its inputs."""

    job: dict[str, Any]
    files: FileHashes  # every file that was shipped with the job, including clusterctl's own code
    record: Record

    @property
    def own_files(self) -> FileHashes:
        """The hashes of the user's shipped files, without the job file, whose settings are compared apart."""
        left_out = (record.OURS, record.JOB_FILE)
        return {name: digest for name, digest in self.files.items() if not name.startswith(left_out)}

    @property
    def trainer_files(self) -> FileHashes:
        """The hashes of the files of clusterctl's own code that train this job."""
        return record.trainer_files(self.job, self.files)


@dataclass(frozen=True)
class Attempt:
    """One start of a run: its first submit, or a resume."""

    number: int
    status: str
    steps: tuple[int, int] | None  # the first and the last step that the attempt trained
    provenance: Provenance


def stored_job(store: Store, folder: str) -> dict[str, Any]:
    """Returns a run folder's job.json, or {} if the file is missing or the job has overwritten it."""
    try:
        stored = read_json(store, f"{folder}/{protocol.JOB}")
    except DamagedFile:
        return {}
    return stored if isinstance(stored.get("job"), dict) else {}


def ppo_job(stored: dict[str, Any]) -> SamplingJob | None:
    """Parses a stored job.json into the planned job, if that job trains on responses that it samples.

    Returns None for any other kind of job, and for a job that this release cannot parse.
    """
    document = stored.get("job", {})
    try:
        job = job_classes.stored_class(document).model_validate(document)
    except ValidationError:
        return None
    if not isinstance(job, SamplingJob) or not job.kind.trains:
        return None

    if job.reward:
        set_by_user = dict(flatten(stored.get("asked") or {}))
        if "reward.workers" not in set_by_user:
            job.reward.model_fields_set.discard("workers")  # the planner chose the number
    return job


def shipped_tree(store: Store, folder: str) -> dict[str, list[int]]:
    """Returns the size and the modification time of each file of the user's that was shipped with a run."""
    tree = store.remote(file_io.tree)(f"{folder}/{protocol.CODE}")
    return {name: facts for name, facts in tree.items() if not name.startswith(record.OURS)}


def read_provenance(store: Store, folder: str) -> Provenance:
    """Reads what a run, or an earlier attempt of it, was made from.

    If an older release stored no record of the inputs, the record is derived from the shipped files.
    """
    stored = stored_job(store, folder)
    job = stored.get("job", {})
    shipped = store.remote(contents.file_digests)(f"{folder}/{protocol.CODE}")
    made_from = record.of_stored(stored) or record.of_shipped(job, shipped)
    if made_from["format"] > record.FORMAT:
        raise Error(f"{store.path(folder)} was written by a newer clusterctl; upgrade this one")
    return Provenance(job, shipped, made_from)


def earlier_attempts(store: Store, run_id: str) -> list[Attempt]:
    """Returns a run's attempts before its current one, oldest first."""
    root = f"{run_id}/{protocol.ATTEMPTS}"
    endings = store.remote(file_io.documents)(root, protocol.ATTEMPT)
    numbers = [name for name in endings if name.isdecimal()]

    found = []
    for name in sorted(numbers, key=int):
        status = str(endings[name].get("status"))
        steps = endings[name].get("steps")
        found.append(Attempt(int(name), status, steps, read_provenance(store, f"{root}/{name}")))
    return found


def checkpoint_step(store: Store, run_id: str) -> int | None:
    """Returns the step of a run's latest checkpoint, or None if it has no checkpoint."""
    return attempts.checkpoint_step(store.remote(file_io.tree)(f"{run_id}/{protocol.CHECKPOINTS}"))


def differences(before: Provenance, after: Provenance, most_files: int = FILES_SHOWN) -> list[str]:
    """Returns a line for each setting, input and file that differs, and one for the trainer's own code."""
    changed = changed_files(before.own_files, after.own_files)

    lines = changed_settings(before.job, after.job)
    lines += _changed_inputs(before.record, after.record)
    lines += _changed_trainer(before.trainer_files, after.trainer_files)
    lines += changed[:most_files]
    if len(changed) > most_files:
        lines.append(f"and {len(changed) - most_files} more files")
    return lines


def _changed_inputs(before: Record, after: Record) -> list[str]:
    """Returns a line for each input, such as the model or the data, whose content has changed.

    An input that was shipped with the job both times is left out, since its files are listed instead.
    """
    lines = []
    for key, now in after["inputs"].items():
        was = before["inputs"].get(key, now)
        is_shipped = all(entry["source"].startswith(record.SHIPPED) for entry in (was, now))
        if record.is_same(was, now) is False and not is_shipped:
            lines.append(f"{key}: other content ({record.version(was)} -> {record.version(now)})")
    return lines


def _changed_trainer(before: FileHashes, after: FileHashes) -> list[str]:
    """Returns one line that names the changed files of the trainer's code, or no line if none changed."""
    names = _differing_keys(before, after)
    if not (before and after and names):
        return []

    names.sort(key=lambda name: (not name.startswith(f"{record.OURS}trainer/"), name))
    line = f"the trainer's own code: changed in {', '.join(names[:TRAINER_FILES_SHOWN])}"
    if len(names) > TRAINER_FILES_SHOWN:
        line += f" and {len(names) - TRAINER_FILES_SHOWN} more"
    return [line]


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Returns a line for each setting that differs between two jobs.

    The values of environment variables are not shown, since they may be passwords.
    """
    old = dict(flatten(before))
    new = dict(flatten(after))

    # A key that was added in a later release has the value that the older job implied.
    implied = with_added_keys(job_classes.stored_class(before), before) if before else {}
    old |= {key: value for key, value in flatten(implied) if key in new and key not in old}

    lines = []
    for key in _differing_keys(old, new):
        if key.startswith("env."):
            lines.append(f"{key}: {_kind_of_change(old.get(key), new.get(key))}")
        else:
            lines.append(f"{key}: {_format_value(old.get(key))} -> {_format_value(new.get(key))}")
    return lines


def _format_value(value: Any) -> str:
    """Formats a setting's value as JSON, with any passwords hidden."""
    if value is None:
        return "not set"
    return json.dumps(without_passwords(value), ensure_ascii=False)


def shallowest_first(names: Iterable[str]) -> list[str]:
    """Sorts paths by their depth, and then by name.

    A list that is cut short then keeps top-level files, such as the reward's, and drops those in subfolders.
    """
    return sorted(names, key=lambda name: (name.count("/"), name))


def changed_files(before: FileHashes, after: FileHashes) -> list[str]:
    """Returns a line for each file that was added, removed or changed."""
    names = shallowest_first(_differing_keys(before, after))
    return [f"{name}: {_kind_of_change(before.get(name), after.get(name))}" for name in names]


def _differing_keys(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def _kind_of_change(before: object, after: object) -> str:
    if before is None:
        return "added"
    if after is None:
        return "removed"
    return "changed"
