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
from clusterctl.node.files import contents
from clusterctl.node.files import file_io as files
from clusterctl.runner.record import attempts

FileHashes = dict[str, str]  # by the name of a shipped file
FILES_SHOWN = 10
TRAINER_FILES_SHOWN = 3


@dataclass(frozen=True)
class Provenance:
    """All that an attempt was made from."""

    job: dict[str, Any]
    files: FileHashes  # all that were shipped, ours too
    record: Record

    @property
    def own_files(self) -> FileHashes:
        """The user's. The job file is left out, since its settings are compared one by one."""
        left_out = (record.OURS, record.JOB_FILE)
        return {name: digest for name, digest in self.files.items() if not name.startswith(left_out)}

    @property
    def trainer_files(self) -> FileHashes:
        return record.trainer_files(self.job, self.files)


@dataclass(frozen=True)
class Attempt:
    number: int
    status: str
    steps: tuple[int, int] | None  # the first and the last that it made
    provenance: Provenance


def stored_job(store: Store, folder: str) -> dict[str, Any]:
    """Returns the folder's job.json, or {} if it is missing or the job has overwritten it."""
    try:
        stored = read_json(store, f"{folder}/{protocol.JOB}")
    except DamagedFile:
        return {}
    return stored if isinstance(stored.get("job"), dict) else {}


def ppo_job(stored: dict[str, Any]) -> SamplingJob | None:
    """Returns the job of a job.json as it was planned, or None if it is of another kind or release."""
    document = stored.get("job", {})
    try:
        job = job_classes.stored_class(document).model_validate(document)
    except ValidationError:
        return None
    if not isinstance(job, SamplingJob) or not job.kind.trains:
        return None
    if job.reward and "reward.workers" not in dict(flatten(stored.get("asked") or {})):
        job.reward.model_fields_set.discard("workers")  # the planner chose them
    return job


def shipped_tree(store: Store, folder: str) -> dict[str, list[int]]:
    """Returns the size and the modification time of each of the user's files in the folder's `code`."""
    tree = store.remote(files.tree)(f"{folder}/{protocol.CODE}")
    return {name: facts for name, facts in tree.items() if not name.startswith(record.OURS)}


def read_provenance(store: Store, folder: str) -> Provenance:
    """Of a run or an earlier attempt. One from before runs had a record gets what follows from its files."""
    stored = stored_job(store, folder)
    job = stored.get("job", {})
    shipped = store.remote(contents.file_digests)(f"{folder}/{protocol.CODE}")
    made_from = record.of_stored(stored) or record.of_shipped(job, shipped)
    if made_from["format"] > record.FORMAT:
        raise Error(f"{store.path(folder)} was written by a newer clusterctl; upgrade this one")
    return Provenance(job, shipped, made_from)


def earlier_attempts(store: Store, run_id: str) -> list[Attempt]:
    root = f"{run_id}/{protocol.ATTEMPTS}"
    endings = store.remote(files.documents)(root, protocol.ATTEMPT)
    found = []
    for name in sorted(filter(str.isdecimal, endings), key=int):
        status = str(endings[name].get("status"))
        steps = endings[name].get("steps")
        found.append(Attempt(int(name), status, steps, read_provenance(store, f"{root}/{name}")))
    return found


def checkpoint_step(store: Store, run_id: str) -> int | None:
    return attempts.checkpoint_step(store.remote(files.tree)(f"{run_id}/{protocol.CHECKPOINTS}"))


def differences(before: Provenance, after: Provenance, most_files: int = FILES_SHOWN) -> list[str]:
    """Returns a line for each setting, input and file that differs, and one for the trainer's own code."""
    changed = changed_files(before.own_files, after.own_files)
    lines = changed_settings(before.job, after.job) + _changed_inputs(before.record, after.record)
    lines += _changed_trainer(before.trainer_files, after.trainer_files) + changed[:most_files]
    return lines + [f"and {len(changed) - most_files} more files"] * (len(changed) > most_files)


def _changed_inputs(before: Record, after: Record) -> list[str]:
    """Of an input that was shipped both times, the files are named instead."""
    lines = []
    for key, now in after["inputs"].items():
        was = before["inputs"].get(key, now)
        is_shipped = all(entry["source"].startswith(record.SHIPPED) for entry in (was, now))
        if record.is_same(was, now) is False and not is_shipped:
            lines.append(f"{key}: other content ({record.version(was)} -> {record.version(now)})")
    return lines


def _changed_trainer(before: FileHashes, after: FileHashes) -> list[str]:
    names = [name for name in before | after if before.get(name) != after.get(name)]
    if not (before and after and names):
        return []
    names.sort(key=lambda name: (not name.startswith(f"{record.OURS}trainer/"), name))
    more = f" and {len(names) - TRAINER_FILES_SHOWN} more" * (len(names) > TRAINER_FILES_SHOWN)
    return [f"the trainer's own code: changed in {', '.join(names[:TRAINER_FILES_SHOWN])}{more}"]


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Returns a line for each setting that differs. A variable's value may be a password, so is left out."""
    old = dict(flatten(before))
    new = dict(flatten(after))
    implied = with_added_keys(job_classes.stored_class(before), before) if before else {}
    old |= {key: value for key, value in flatten(implied) if key in new and key not in old}

    def shown(value: Any) -> str:
        return "not set" if value is None else json.dumps(without_passwords(value), ensure_ascii=False)

    def change(key: str, was: Any, now: Any) -> str:
        return _change(was, now) if key.startswith("env.") else f"{shown(was)} -> {shown(now)}"

    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key}: {change(key, old.get(key), new.get(key))}" for key in keys]


def shallowest_first(names: Iterable[str]) -> list[str]:
    """Sort paths so that a list which is cut short keeps the reward, rather than a folder beside it."""
    return sorted(names, key=lambda name: (name.count("/"), name))


def changed_files(before: FileHashes, after: FileHashes) -> list[str]:
    names = shallowest_first(name for name in before | after if before.get(name) != after.get(name))
    return [f"{name}: {_change(before.get(name), after.get(name))}" for name in names]


def _change(before: object, after: object) -> str:
    return "added" if before is None else "removed" if after is None else "changed"
