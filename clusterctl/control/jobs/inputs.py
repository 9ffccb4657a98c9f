"""Checks a job's local data files and reward function, without running any of the user's code."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterctl.common.chat.messages import is_reply
from clusterctl.common.config import sources
from clusterctl.common.config.data import Data
from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.data import files, sets, tables, templates
from clusterctl.common.data.conversations import conversation_of
from clusterctl.control.jobs import reward_source
from clusterctl.errors import BadInput, BadRow
from clusterctl.rewards.base import FunctionContext

VERL_COLUMNS = ("data_source", "reward_model")
ARGUMENTS = {  # the arguments of a reward function: ours, and those that OpenRLHF and verl pass
    "job": ("prompt", "response", "answer"),
    "openrlhf": ("queries", "prompts", "labels"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}


MAX_DISTINCT = 100_000  # prompts that are remembered, to count duplicates
# The data sources for which verl 0.9.1's default_compute_score has a reward.
VERL_SOURCES = re.compile(
    r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|aime.*"
    r"|math(_dapo(_reasoning)?)?|numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)"
    r"|codecontests|apps|codeforces|taco|hiyouga/geometry3k"
    r"|searchR1_(nq|triviaqa|popqa|hotpotqa|2wikimultihopqa|musique|bamboogle)"
)


@dataclass
class Scan:
    """The result of reading one data file: its first problem, or its rows, prompts and columns."""

    problem: str | None = None
    rows: int = 0
    prompts: set[int] = field(default_factory=set)  # their hashes
    columns: dict[str, None] = field(default_factory=dict)
    filled: set[str] = field(default_factory=set)  # the fields of the template that have a column


def local(source: str | None, folder: Path) -> Path | None:
    """Returns the path on this machine that an input names, relative to `folder`, or None if
    there is none.
    """
    if not source or source.startswith((sources.ON_NODE, "run:")):
        return None
    path = folder / sources.user_path(source)
    return path if os.path.exists(path) else None  # noqa: PTH110  (a name that is too long is missing)


def check(job: Job, folder: Path) -> tuple[list[str], list[str]]:
    """Checks the job's local data files and code, and returns (problems, warnings)."""
    if not isinstance(job, TrainJob):
        return [], []

    data = job.data
    scans = {
        source: _scan_source(job, source, folder) for source in [*data.sources, *data.eval_sets.values()]
    }
    valid = {source: scan for source, scan in scans.items() if scan and not scan.problem}
    problems = [scan.problem for scan in scans.values() if scan]

    context = None  # the columns are known only if every data file was read
    if len(valid) == len(scans):
        columns: dict[str, None] = {}
        for scan in valid.values():
            columns.update(scan.columns)
        context = FunctionContext(list(columns), data.prompt, data.answer)
    problems.append(_check_reward(job, folder, context))
    problems.append(_check_agent(job, folder))
    if isinstance(job, ExternalPpoJob) and not job.reward:
        problems.append(_check_extra_reward(job, folder))

    warnings = []
    for source, scan in valid.items():
        warnings += [f"{source}: {text}" for text in templates.warnings(data, scan.filled, scan.columns)]
    if not job.agent:  # an environment's `reset` may make a different task of each row
        warnings += _duplicates([valid[source] for source in data.sources if source in valid])
    return [problem for problem in problems if problem], warnings


def _scan_source(job: TrainJob, source: str, folder: Path) -> Scan | None:
    """Scans one data source of the job. Returns None unless it is a local file of a known format."""
    path = local(source, folder)
    if not path or not path.is_file() or not files.DataFile(path, path.name).format:
        return None

    data = job.data
    changed = path.stat().st_mtime_ns
    needs_answer = sets.needs_answer(job)
    return _scan(path, changed, source, type(data), data.model_dump_json(), needs_answer, _verl_checks(job))


def _check_reward(job: TrainJob, folder: Path, context: FunctionContext | None) -> str | None:
    """Returns what is wrong with the job's `reward.function`, if its file is on this machine."""
    if not job.reward or not job.reward.function:
        return None
    source, _, name = job.reward.function.rpartition(":")
    path = local(source, folder)
    problem = reward_source.problem(path, name, context) if path else None
    return f"the reward function {job.reward.function} {problem}" if problem else None


def _check_agent(job: TrainJob, folder: Path) -> str | None:
    """Returns what is wrong with the code that `[agent]` names, if its file is on this machine."""
    if not job.agent:
        return None
    source, _, name = job.agent.source.rpartition(":")
    path = local(source, folder)
    problem = reward_source.class_problem(path, name) if path else None
    return f"the environment {job.agent.source} {problem}" if problem else None


def _duplicates(scans: list[Scan]) -> list[str]:
    """Returns a warning if more than half of the training prompts are duplicates."""
    count = sum(scan.rows for scan in scans)
    distinct = len(set().union(*(scan.prompts for scan in scans)))
    if 2 * distinct >= count or distinct >= MAX_DISTINCT:
        return []
    return [
        f"most prompts are duplicates: data.train has {count:,} rows and {distinct:,} different prompts; "
        "if another column tells them apart, name it in data.prompt or data.template"
    ]


def _verl_checks(job: Job) -> str:
    """Says what to check in the rows of a verl job that has no [reward]: "columns", "sources" or nothing
    ("").

    Such a job needs verl's own columns. If [extra] names no reward either, each row's `data_source` must also
    be one that verl can score.
    """
    if not isinstance(job, ExternalPpoJob) or job.engine != "verl" or job.reward:
        return ""
    others = (
        "custom_reward_function.path",
        "reward_model.enable",
        "reward_manager.",
        "custom_cls.",
        "agent.",
    )
    named = any(value and any(part in key for part in others) for key, value in job.extra.items())
    return "columns" if named else "sources"


def _check_extra_reward(job: ExternalPpoJob, folder: Path) -> str | None:
    """Check the reward function that [extra] names, if its path is relative and so lies in working_dir."""
    option = "reward.remote_url"
    name = "reward_func"
    if job.engine == "verl":
        option = "reward.custom_reward_function.path"
        name = str(job.extra.get("reward.custom_reward_function.name", "compute_score"))
    file = str(job.extra.get(option))
    if not file.endswith(".py") or file.startswith(("/", "~/")) or "://" in file or "{" in file:
        return None
    root = local(job.working_dir, folder)
    path = root and local(file, root)
    if not path or not path.is_file():
        return f"extra.{option} is {file}, which is not in working_dir; set that to the folder that has it"
    if any(key.lstrip("+").startswith("reward.reward_manager.") for key in job.extra):
        return None  # a manager decides how the function is called
    problem = reward_source.own_problem(path, name, ARGUMENTS[job.engine], by_name=job.engine == "verl")
    return problem and f"the reward function {file}:{name} {problem}"


@functools.cache  # the runs of a sweep share their files
def _scan(
    path: Path, _changed: int, name: str, kind: type[Data], keys: str, needs_answer: bool, verl: str
) -> Scan:
    """Reads every row of a data file, and stops at the first bad one.

    `_changed` is the file's modification time, which only serves as part of the cache key. `keys` is the
    job's [data] table as JSON, and `verl` is the result of `_verl_checks`.
    """
    data = kind.model_validate_json(keys)
    scan = Scan()
    try:
        for place, row in tables.read_table(
            data, f"{sources.ON_NODE}{path.absolute()}", name, data.train_split
        ):
            with sets.placed(name, place):
                if verl:  # verl parses images and chats itself
                    _check_verl_row(row, data, verl == "sources")
                else:
                    _scan_row(scan, row, data, needs_answer)
            scan.columns.update(dict.fromkeys(row))
    except BadInput as error:
        return Scan(str(error))
    return scan if scan.columns else Scan(f"{name} has no rows; add at least one prompt")


def _scan_row(scan: Scan, row: dict[str, Any], data: Data, needs_answer: bool) -> None:
    """Checks that a row makes a valid conversation, and counts it and its prompt in `scan`."""
    scan.filled |= templates.filled_columns(data, row)
    conversation = conversation_of(row, data, needs_answer, scan.filled)
    if conversation:
        scan.rows += 1
        if len(scan.prompts) < MAX_DISTINCT:
            prompt_texts = [message["content"] for message in conversation.messages if not is_reply(message)]
            scan.prompts.add(hash(tuple(prompt_texts)))


def _check_verl_row(row: dict[str, Any], data: Data, needs_known_source: bool) -> None:
    """Raises BadRow if verl's built-in rewards could not score the row."""
    lacking = [column for column in (*VERL_COLUMNS, data.prompt) if column not in row]
    if lacking:
        fix = "set data.prompt" if lacking[0] == data.prompt else "add a [reward]"
        raise BadRow(f"verl's own rewards need a column {lacking[0]!r}; {fix}")
    source = str(row["data_source"])
    if needs_known_source and not VERL_SOURCES.fullmatch(source):
        raise BadRow(f"verl has no reward of its own for the data_source {source!r}; add a [reward]")
