"""The record of what an attempt was made from: the digests or commits of its models, data and code.

It is stored as `record` in job.json. docs/reference/run-record.md has the format.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, cast

from clusterctl.node.files import contents, digests, file_io
from clusterctl.node.files.contents import Content

T = TypeVar("T")

FORMAT = 1
JOB = "job.json"
MODEL_KEY = "model.path"
KINDS = {
    MODEL_KEY: contents.MODEL,
    "reward.model": contents.MODEL,
    "data.train": contents.DATA,
    "data.eval": contents.DATA,
    "reward.function": contents.CODE,
    "agent.class": contents.CODE,
}
OURS = "clusterctl/"  # the prefix of our own code among the shipped files
JOB_FILE = (
    "clusterctl-job-file/"  # among the shipped files, the folder that holds the job file as it was written
)
_NOT_THE_TRAINER = ("clusterctl/node/", "clusterctl/runner/")
# The prefixes of common/config/sources.py, which the runner cannot import.
SHIPPED = "./"
ON_NODE = "node:"
MODELSCOPE = "modelscope:"
RUN = "run:"
_UPLOADED = re.compile(rf"{ON_NODE}([~/].*?/inputs/[0-9a-f]{{12}})/")

MEASURE_SECONDS = 3600  # for a node to read a model that it has not read before
HEAD = "the head"
Places = dict[str, list[str]]  # a path and a kind, by the job's key
Measured = dict[str, dict[str, Content]]  # by node, then by the job's key


class Input(Content):
    """One input of a job: a model, a data source or a code file.

    An input on Hugging Face has a `commit` in place of digests.
    """

    source: str  # as the planned job spells it, without the name of a function or class
    revision: NotRequired[str]  # the branch, tag or commit that the job asked for
    commit: NotRequired[str]
    local: NotRequired[str]  # the path on the laptop of an input that went over SSH


class Resumed(TypedDict):
    """What the submit knew about the checkpoint that this attempt resumes from."""

    step: int
    finished: bool  # the run had succeeded
    data: list[Input]  # the sources of data.train that the checkpoint was trained on
    other_data: bool  # those sources differ from this attempt's


class Record(TypedDict):
    """What one attempt of a run was made from: its inputs, our trainer's code, and any checkpoint."""

    format: int
    inputs: dict[str, Input]  # by the job's key, such as data.train.2 or data.eval.gsm8k
    trainer: NotRequired[str]  # the digest of our own code
    like: NotRequired[str]  # the run that this one repeats
    resumed: NotRequired[Resumed]


def without_digests(job: Mapping[str, Any]) -> Record:
    """Returns a record that lists the sources of a planned job's inputs, with no digests or commits yet."""
    inputs = {}
    for key, holder, index in _source_slots(job):
        source = holder[index]
        if kind_of(key) == contents.CODE:
            source = source.rpartition(":")[0]  # without the name of the function or class
        entry = Input(source=source)
        inputs[key] = entry
        if takes_a_commit(job, key, entry) and "@" in source:  # its table has no key for a revision
            entry["source"], _, entry["revision"] = source.partition("@")
    if MODEL_KEY in inputs and job["model"].get("revision"):
        inputs[MODEL_KEY]["revision"] = job["model"]["revision"]
    return Record(format=FORMAT, inputs=inputs)


def of_stored(stored: Mapping[str, Any]) -> Record | None:
    """Returns the record in a job.json, or None if it has no record or the job has overwritten it."""
    found = stored.get("record")
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        return None
    if found["format"] > FORMAT or isinstance(found.get("inputs"), dict):
        return cast(Record, found)
    return None


def of_shipped(job: Mapping[str, Any], shipped: Mapping[str, str]) -> Record:
    """Returns a job's record, with digests for the inputs and the trainer that were shipped with the job.

    `shipped` holds the digest of each shipped file, by its name.
    """
    record = without_digests(job)
    for key, entry in record["inputs"].items():
        if entry["source"].startswith(SHIPPED):
            add(entry, contents.of_digests(_files_of(key, entry["source"], shipped), kind_of(key)))
    ours = trainer_files(job, shipped)
    if ours:
        record["trainer"] = digests.combined(ours)
    return record


def add(entry: Input, content: Content) -> None:
    """Copies the digests of a measured file or folder into the record's entry for that input."""
    if "digest" in content:
        entry["digest"] = content["digest"]
    if "weights" in content:
        entry["weights"] = content["weights"]


def trainer_files(job: Mapping[str, Any], shipped: Mapping[str, T]) -> dict[str, T]:
    """Returns the shipped files of clusterctl that affect what a run computes. A command job has none."""
    if job.get("engine") == "command":
        return {}
    ours = [name for name in shipped if name.startswith(OURS) and name.endswith(".py")]
    return {name: shipped[name] for name in ours if not name.startswith(_NOT_THE_TRAINER)}


def kind_of(key: str) -> str:
    """Returns whether a job's key, such as data.train.2, names a model, data or code."""
    return KINDS[".".join(key.split(".")[:2])]


def takes_a_commit(job: Mapping[str, Any], key: str, entry: Input) -> bool:
    """Returns whether an input can be pinned to a commit: it is on Hugging Face, and our code loads it.

    In a job with no [reward], verl or OpenRLHF loads the data itself.
    """
    is_read_as_it_is = job.get("engine") != "builtin" and job.get("task") == "ppo" and not job.get("reward")
    if kind_of(key) == contents.CODE or (kind_of(key) == contents.DATA and is_read_as_it_is):
        return False
    return not entry["source"].startswith((SHIPPED, ON_NODE, MODELSCOPE, RUN))


def is_uploaded(source: str) -> bool:
    """Returns whether a source names a large input that a submit has uploaded to the nodes."""
    return bool(_UPLOADED.match(source))


def uploaded_packages(pip: list[str] | str) -> list[str]:
    """Returns the folders on the nodes that hold the large wheels in a planned job's `pip`."""
    return [found[1] for found in map(_UPLOADED.search, pip) if found]


def training_data(record: Record) -> list[Input]:
    """Returns the record's entries for the sources of data.train."""
    return [entry for key, entry in record["inputs"].items() if key.startswith("data.train")]


def is_same(before: Input, now: Input, part: Literal["digest", "weights"] = "digest") -> bool | None:
    """Returns whether two inputs have the same contents, judged by digest, by commit, or else by name.

    None means that it cannot be told: the names differ, and there are no digests or commits to compare.
    """
    if part in before and part in now:
        return before[part] == now[part]
    if "commit" in before and "commit" in now:
        return before["commit"] == now["commit"]
    is_revision_kept = now.get("revision") in (before.get("revision"), before.get("commit"))
    if before["source"].rstrip("/") == now["source"].rstrip("/") and is_revision_kept:
        return True
    return None


def version(entry: Input) -> str | None:
    """Returns the first 12 characters of an input's digest or commit, for messages, or None if it has
    neither.
    """
    identifier = entry.get("digest") or entry.get("commit")
    return identifier[:12] if identifier else None


def is_read_on_every_node(job: Mapping[str, Any], key: str) -> bool:
    """Returns whether any node may read this input, and not only the head.

    The built-in trainer reads data and code only in its driver, which runs on the head unless the job's
    `driver` table places it.
    """
    is_placed = any(job.get("driver", {}).values())
    return kind_of(key) == contents.MODEL or job.get("engine") != "builtin" or is_placed


def versioned(entry: Input) -> str:
    """Returns an input's source with its version, as in `org/name@commit`, for common/data/hub.py."""
    version = entry.get("commit") or entry.get("revision")
    return f"{entry['source']}@{version}" if version else entry["source"]


def pinned_job(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the job in a job.json or a RunSpec, with the version to load appended to each hub ID."""
    job = copy.deepcopy(stored["job"])
    record = of_stored(stored) or without_digests(job)
    spellings = {
        key: versioned(entry) for key, entry in record["inputs"].items() if kind_of(key) != contents.CODE
    }
    respell(job, spellings)
    return job


def running_job(folder: Path) -> dict[str, Any]:
    """Reads the job from a run folder for its engine, with each hub ID pinned to the recorded version."""
    return pinned_job(json.loads((folder / JOB).read_bytes()))


def was_asked_for(folder: Path, table: str, key: str) -> bool:
    """Returns whether the user, and not the planner, set this key of a run's job.

    Release 0.1 did not record that, so the answer for its runs is always True.
    """
    asked = file_io.read_json(folder / JOB).get("asked")
    return asked is None or (asked.get(table) or {}).get(key) is not None


def resumed_from(folder: Path, step: int) -> Resumed | None:
    """Returns what the submit knew about the resumed checkpoint, or None if its step is not `step`."""
    resumed: Resumed | None = file_io.read_json(folder / JOB).get("record", {}).get("resumed")
    return resumed if resumed and resumed["step"] == step else None


def respell(job: dict[str, Any], spellings: Mapping[str, str]) -> None:
    """Replaces sources in the job, in place. `spellings` holds the new source for some of the job's keys."""
    for key, holder, index in _source_slots(job):
        holder[index] = spellings.get(key, holder[index])


def show_commit(job: dict[str, Any], record: Record) -> None:
    """Sets a planned job's model.revision to the commit that the record has for the model, if any."""
    commit = record["inputs"].get(MODEL_KEY, Input(source="")).get("commit")
    if commit:
        job["model"]["revision"] = commit


def _source_slots(job: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields, for each source in a job, its key, the table or list that holds it, and its index there."""
    for key in KINDS:
        name, field = key.split(".")
        table = job.get(name)
        value = table.get(field) if isinstance(table, dict) else None
        if isinstance(value, list):
            yield from ((f"{key}.{index + 1}", value, index) for index in range(len(value)))
        elif isinstance(value, dict):
            yield from ((f"{key}.{index}", value, index) for index in value)
        elif isinstance(value, str):
            yield key, table, field


def _files_of(key: str, source: str, shipped: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests of a shipped input's files, by their names within the input.

    A code file's input includes everything that was shipped in the same folder.
    """
    path = source.removeprefix(SHIPPED)
    if kind_of(key) == contents.CODE:
        path = path.rpartition("/")[0]
    if path in shipped:
        return {"": shipped[path]}
    return {name[len(path) + 1 :]: value for name, value in shipped.items() if name.startswith(f"{path}/")}
