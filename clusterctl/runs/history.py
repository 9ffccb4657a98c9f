"""Reads the settings and files of a run's attempts, and compares two attempts or two runs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from clusterctl.config.external import ExternalPpoJob, flatten
from clusterctl.config.ppo import PpoJob
from clusterctl.errors import Error
from clusterctl.node import files
from clusterctl.runfolder import protocol
from clusterctl.runfolder.redact import without_passwords
from clusterctl.runner import attempts
from clusterctl.runs.store import Store, read_json

FileHashes = dict[str, str]  # by the name of a shipped file
OURS = "clusterctl/"  # the prefix of our own code among the shipped files
# What a job of release 0.1 meant without these keys.
_ADDED_KEYS: dict[str, Any] = {"reward.on_error": "fail", "rollout.stop": []}
_ADDED_KEYS |= {"algorithm.loss": "ppo", "algorithm.overlong_tokens": 0, "algorithm.overlong_penalty": 1.0}
_ADDED_KEYS |= {"rollout.lag": 0, "rollout.refill": False, "rollout.refill_rounds": 10}
_ADDED_KEYS |= {"task": "ppo", "rollout.eval_samples": 1}
_ADDED_KEYS |= {"checkpoint.copies": 2, "recovery.shrink": False, "priority": 0, "data.overlap": "allow"}


@dataclass(frozen=True)
class Attempt:
    number: int
    status: str
    steps: tuple[int, int] | None  # the first and the last that it made
    job: dict[str, Any]
    files: FileHashes


def stored_job(store: Store, folder: str) -> dict[str, Any]:
    """Returns the folder's job.json, or {} if it is missing or the job has overwritten it."""
    try:
        stored = read_json(store, f"{folder}/{protocol.JOB}")
    except Error as error:
        if "is damaged" not in str(error):
            raise
        return {}
    return stored if isinstance(stored.get("job"), dict) else {}


def ppo_job(stored: dict[str, Any]) -> PpoJob | None:
    """Returns the job of a job.json as it was planned, or None if it is of another kind or release."""
    document = stored.get("job", {})
    try:
        job = (PpoJob if document.get("engine") == "builtin" else ExternalPpoJob).model_validate(document)
    except ValidationError:
        return None
    if job.reward and "reward.workers" not in dict(flatten(stored.get("asked") or {})):
        job.reward.model_fields_set.discard("workers")  # the planner chose them
    return job


def shipped_tree(store: Store, folder: str) -> dict[str, list[int]]:
    """Returns the size and the modification time of each of the user's files in the folder's `code`."""
    tree = store.remote(files.tree)(f"{folder}/{protocol.CODE}")
    return {name: facts for name, facts in tree.items() if not name.startswith(OURS)}


def shipped(store: Store, folder: str) -> FileHashes:
    sizes = {name: size for name, (size, _) in shipped_tree(store, folder).items()}
    return store.remote(files.checksums)(f"{folder}/{protocol.CODE}", sizes) if sizes else {}


def earlier_attempts(store: Store, run_id: str) -> list[Attempt]:
    root = f"{run_id}/{protocol.ATTEMPTS}"
    records, found = store.remote(files.documents)(root, protocol.ATTEMPT), []
    for name in sorted(filter(str.isdecimal, records), key=int):
        record, folder = records[name], f"{root}/{name}"
        job, hashes = stored_job(store, folder).get("job", {}), shipped(store, folder)
        found.append(Attempt(int(name), str(record.get("status")), record.get("steps"), job, hashes))
    return found


def checkpoint_step(store: Store, run_id: str) -> int | None:
    return attempts.checkpoint_step(store.remote(files.tree)(f"{run_id}/{protocol.CHECKPOINTS}"))


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Returns a line for each setting that differs. A variable's value may be a password, so is left out."""
    old, new = dict(flatten(before)), dict(flatten(after))
    old |= {key: value for key, value in _ADDED_KEYS.items() if key in new and key not in old}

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
