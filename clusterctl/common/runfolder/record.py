"""What an attempt was made from. It is `record` in job.json; docs/guides/repeat-a-run.md has the format."""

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
JOB_FILE = "clusterctl-job-file/"  # among them, the folder that holds the job file as it was written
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
    """A model, data source or code file. One on Hugging Face has a `commit` in place of digests."""

    source: str  # as the planned job spells it, without the name of a function or class
    revision: NotRequired[str]  # the branch, tag or commit that the job asked for
    commit: NotRequired[str]
    local: NotRequired[str]  # the path on the laptop of an input that went over SSH


class Resumed(TypedDict):
    """What the submit knew of the checkpoint from which the attempt goes on."""

    step: int
    finished: bool  # the run had succeeded
    data: list[Input]  # the sources of data.train that the checkpoint was trained on
    other_data: bool  # they are not this attempt's


class Record(TypedDict):
    format: int
    inputs: dict[str, Input]  # by the job's key, such as data.train.2 or data.eval.gsm8k
    trainer: NotRequired[str]  # the digest of our own code
    like: NotRequired[str]  # the run that this one repeats
    resumed: NotRequired[Resumed]


def without_digests(job: Mapping[str, Any]) -> Record:
    """Returns the record of a planned job, with its sources alone."""
    inputs = {}
    for key, holder, index in _places(job):
        source = holder[index].rpartition(":")[0] if kind_of(key) == contents.CODE else holder[index]
        inputs[key] = entry = Input(source=source)
        if takes_a_commit(job, key, entry) and "@" in source:  # its table has no key for a revision
            entry["source"], _, entry["revision"] = source.partition("@")
    if MODEL_KEY in inputs and job["model"].get("revision"):
        inputs[MODEL_KEY]["revision"] = job["model"]["revision"]
    return Record(format=FORMAT, inputs=inputs)


def of_stored(stored: Mapping[str, Any]) -> Record | None:
    """Returns the record of a job.json, unless it has none or the job has written over it."""
    found = stored.get("record")
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        return None
    return cast(Record, found) if found["format"] > FORMAT or isinstance(found.get("inputs"), dict) else None


def of_shipped(job: Mapping[str, Any], shipped: Mapping[str, str]) -> Record:
    """Returns as much of a record as follows from the digests of the files that were shipped with a job."""
    record = without_digests(job)
    for key, entry in record["inputs"].items():
        if entry["source"].startswith(SHIPPED):
            add(entry, contents.of_digests(_files_of(key, entry["source"], shipped), kind_of(key)))
    ours = trainer_files(job, shipped)
    if ours:
        record["trainer"] = digests.combined(ours)
    return record


def add(entry: Input, content: Content) -> None:
    if "digest" in content:
        entry["digest"] = content["digest"]
    if "weights" in content:
        entry["weights"] = content["weights"]


def trainer_files(job: Mapping[str, Any], shipped: Mapping[str, T]) -> dict[str, T]:
    """Returns those of our shipped files that decide what a run computes. A command has none."""
    if job.get("engine") == "command":
        return {}
    ours = [name for name in shipped if name.startswith(OURS) and name.endswith(".py")]
    return {name: shipped[name] for name in ours if not name.startswith(_NOT_THE_TRAINER)}


def kind_of(key: str) -> str:
    return KINDS[".".join(key.split(".")[:2])]


def takes_a_commit(job: Mapping[str, Any], key: str, entry: Input) -> bool:
    """Whether the input is on Hugging Face, and we load it. With no [reward], verl or OpenRLHF reads data."""
    is_read_as_it_is = job.get("engine") != "builtin" and job.get("task") == "ppo" and not job.get("reward")
    if kind_of(key) == contents.CODE or (kind_of(key) == contents.DATA and is_read_as_it_is):
        return False
    return not entry["source"].startswith((SHIPPED, ON_NODE, MODELSCOPE, RUN))


def is_uploaded(source: str) -> bool:
    """Whether it names a large input that a submit has put on the nodes."""
    return bool(_UPLOADED.match(source))


def uploaded_packages(pip: list[str] | str) -> list[str]:
    """Returns the folders on the nodes of a planned job's large wheels."""
    return [found[1] for found in map(_UPLOADED.search, pip) if found]


def training_data(record: Record) -> list[Input]:
    return [entry for key, entry in record["inputs"].items() if key.startswith("data.train")]


def is_same(before: Input, now: Input, part: Literal["digest", "weights"] = "digest") -> bool | None:
    """Whether two inputs hold the same. None means that they have other names, and cannot be compared."""
    if part in before and part in now:
        return before[part] == now[part]
    if "commit" in before and "commit" in now:
        return before["commit"] == now["commit"]
    is_revision_kept = now.get("revision") in (before.get("revision"), before.get("commit"))
    return (before["source"].rstrip("/") == now["source"].rstrip("/") and is_revision_kept) or None


def version(entry: Input) -> str | None:
    """Returns the start of the digest or the commit, for messages."""
    return (entry.get("digest") or entry.get("commit") or "")[:12] or None


def is_read_on_every_node(job: Mapping[str, Any], key: str) -> bool:
    """The built-in trainer reads data and code in its driver, which is on the head unless it is placed."""
    is_placed = any(job.get("driver", {}).values())
    return kind_of(key) == contents.MODEL or job.get("engine") != "builtin" or is_placed


def versioned(entry: Input) -> str:
    """Returns the source as common/data/hub.py takes it: a hub's id is followed by @ and its commit
    or revision.
    """
    version = entry.get("commit") or entry.get("revision")
    return f"{entry['source']}@{version}" if version else entry["source"]


def pinned_job(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the job of a job.json or a RunSpec, in which every hub's id names the version to load."""
    job = copy.deepcopy(stored["job"])
    inputs = (of_stored(stored) or without_digests(job))["inputs"]
    respell(job, {key: versioned(entry) for key, entry in inputs.items() if kind_of(key) != contents.CODE})
    return job


def running_job(folder: Path) -> dict[str, Any]:
    """Returns the job of a run folder as its engine must take it."""
    return pinned_job(json.loads((folder / JOB).read_bytes()))


def was_asked_for(folder: Path, table: str, key: str) -> bool:
    """Whether the user has set this key of a run's job, and not the planner. Release 0.1 does not tell."""
    asked = file_io.read_json(folder / JOB).get("asked")
    return asked is None or (asked.get(table) or {}).get(key) is not None


def resumed_from(folder: Path, step: int) -> Resumed | None:
    """Returns what the submit knew of a run's checkpoint of `step`, if that is the one which it resumed."""
    resumed: Resumed | None = file_io.read_json(folder / JOB).get("record", {}).get("resumed")
    return resumed if resumed and resumed["step"] == step else None


def respell(job: dict[str, Any], spellings: Mapping[str, str]) -> None:
    """Replace the job's sources by `spellings`, which has some of their keys."""
    for key, holder, index in _places(job):
        holder[index] = spellings.get(key, holder[index])


def show_commit(job: dict[str, Any], record: Record) -> None:
    """Put the model's commit in a planned job's model.revision."""
    commit = record["inputs"].get(MODEL_KEY, Input(source="")).get("commit")
    if commit:
        job["model"]["revision"] = commit


def _places(job: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields the key of each source, the table or list that holds it, and its index there."""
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
    """Returns a shipped input's files by their names within it. Code has all that was shipped beside it."""
    path = source.removeprefix(SHIPPED)
    if kind_of(key) == contents.CODE:
        path = path.rpartition("/")[0]
    if path in shipped:
        return {"": shipped[path]}
    return {name[len(path) + 1 :]: value for name, value in shipped.items() if name.startswith(f"{path}/")}
