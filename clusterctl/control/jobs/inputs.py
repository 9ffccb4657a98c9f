"""Checks the prompt files and the reward function that lie on this machine. No code of the user's is run."""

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
ARGUMENTS = {  # of a job's reward function, and of each trainer's own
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
    """What one pass over a data file has found."""

    problem: str | None = None
    rows: int = 0
    prompts: set[int] = field(default_factory=set)  # their hashes
    columns: dict[str, None] = field(default_factory=dict)
    filled: set[str] = field(default_factory=set)  # the fields of the template that have a column


def local(source: str | None, folder: Path) -> Path | None:
    if not source or source.startswith((sources.ON_NODE, "run:")):
        return None
    path = folder / sources.user_path(source)
    return path if os.path.exists(path) else None  # noqa: PTH110  (a name that is too long is missing)


def check(job: Job, folder: Path) -> tuple[list[str], list[str]]:
    """Returns the problems and the warnings."""
    if not isinstance(job, TrainJob):
        return [], []
    reward = job.reward
    data = job.data
    needs_answer = sets.needs_answer(job)
    scans: dict[str, Scan | None] = {}
    for source in [*data.sources, *data.eval_sets.values()]:
        path = local(source, folder)
        readable = path and path.is_file() and files.DataFile(path, path.name).format
        how = type(data), data.model_dump_json(), needs_answer, _verl_checks(job)
        scans[source] = _scan(path, path.stat().st_mtime_ns, source, *how) if path and readable else None
    whole = {source: scan for source, scan in scans.items() if scan and not scan.problem}
    found = [scan.problem for scan in scans.values() if scan]
    if reward and reward.function:
        source, _, name = reward.function.rpartition(":")
        columns = list(dict.fromkeys(column for scan in whole.values() for column in scan.columns))
        context = FunctionContext(columns, data.prompt, data.answer) if len(whole) == len(scans) else None
        path = local(source, folder)
        if path and (problem := reward_source.problem(path, name, context)):
            found.append(f"the reward function {reward.function} {problem}")
    if job.agent:
        source, _, name = job.agent.source.rpartition(":")
        path = local(source, folder)
        if path and (problem := reward_source.class_problem(path, name)):
            found.append(f"the environment {job.agent.source} {problem}")
    if isinstance(job, ExternalPpoJob) and not reward:
        found.append(_check_extra_reward(job, folder))
    warnings = []
    for source, scan in whole.items():
        warnings += [f"{source}: {text}" for text in templates.warnings(data, scan.filled, scan.columns)]
    if not job.agent:  # its `reset` may make each row's task
        warnings += _duplicates([whole[source] for source in data.sources if source in whole])
    return [problem for problem in found if problem], warnings


def _duplicates(scans: list[Scan]) -> list[str]:
    count = sum(scan.rows for scan in scans)
    distinct = len(set().union(*(scan.prompts for scan in scans)))
    if 2 * distinct >= count or distinct >= MAX_DISTINCT:
        return []
    return [
        f"most prompts are duplicates: data.train has {count:,} rows and {distinct:,} different prompts; "
        "if another column tells them apart, name it in data.prompt or data.template"
    ]


def _verl_checks(job: Job) -> str:
    """Without a [reward], verl needs its own `columns`; and with no other reward, known data `sources`."""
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
    data = kind.model_validate_json(keys)
    scan = Scan()
    try:
        for place, row in tables.read_table(
            data, f"{sources.ON_NODE}{path.absolute()}", name, data.train_split
        ):
            with sets.placed(name, place):
                if verl:  # it reads images and chats by itself
                    _check_verl_row(row, data, verl == "sources")
                else:
                    _scan_row(scan, row, data, needs_answer)
            scan.columns.update(dict.fromkeys(row))
    except BadInput as error:
        return Scan(str(error))
    return scan if scan.columns else Scan(f"{name} has no rows; add at least one prompt")


def _scan_row(scan: Scan, row: dict[str, Any], data: Data, needs_answer: bool) -> None:
    scan.filled |= templates.filled_columns(data, row)
    conversation = conversation_of(row, data, needs_answer, scan.filled)
    if conversation:
        scan.rows += 1
        if len(scan.prompts) < MAX_DISTINCT:
            told = [message["content"] for message in conversation.messages if not is_reply(message)]
            scan.prompts.add(hash(tuple(told)))


def _check_verl_row(row: dict[str, Any], data: Data, needs_known_source: bool) -> None:
    lacking = [column for column in (*VERL_COLUMNS, data.prompt) if column not in row]
    if lacking:
        fix = "set data.prompt" if lacking[0] == data.prompt else "add a [reward]"
        raise BadRow(f"verl's own rewards need a column {lacking[0]!r}; {fix}")
    if needs_known_source and not VERL_SOURCES.fullmatch(source := str(row["data_source"])):
        raise BadRow(f"verl has no reward of its own for the data_source {source!r}; add a [reward]")
