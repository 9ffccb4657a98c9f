"""Checks the prompt files and the reward function that lie on this machine. No code of the user's is run."""

import ast
import functools
import os
from pathlib import Path

from clusterctl.config import sources
from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.job import Job
from clusterctl.config.ppo import Data, PpoJob
from clusterctl.errors import BadInput
from clusterctl.trainer import rows
from clusterctl.trainer.data import BadRow, check_row

VERL_COLUMNS = ("data_source", "reward_model")
ARGUMENTS = {  # of a job's reward function, and of each trainer's own
    "job": ("prompt", "response", "answer"),
    "openrlhf": ("queries", "prompts", "labels"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}


def local(source: str | None, folder: Path) -> Path | None:
    if not source or source.startswith(sources.ON_NODE):
        return None
    path = folder / sources.user_path(source)
    return path if os.path.exists(path) else None  # noqa: PTH110  (a name that is too long is missing)


def problems(job: Job, folder: Path) -> list[str]:
    if not isinstance(job, PpoJob | SftJob):
        return []
    reward = job.reward if isinstance(job, PpoJob) else None
    needs_answer = isinstance(job, SftJob) or bool(reward and reward.rule)
    columns = VERL_COLUMNS if isinstance(job, ExternalPpoJob) and job.engine == "verl" and not reward else ()
    keys = job.data.model_dump_json(include={"train", "prompt", "answer"})
    found = []
    for source in dict.fromkeys((job.data.train, job.data.eval)):
        path = local(source, folder)
        if path and path.is_file() and path.suffix.lower() in rows.SUFFIXES:
            found.append(_check_rows(path, path.stat().st_mtime_ns, source, keys, needs_answer, columns))
    if reward and reward.function:
        source, _, name = reward.function.rpartition(":")
        if path := local(source, folder):
            problem = _check_function(path, name, "job")
            found.append(problem and f"the reward function {reward.function} {problem}")
    if isinstance(job, ExternalPpoJob) and not reward:
        found.append(_check_trainers_own(job, folder))
    return [problem for problem in found if problem]


def _check_trainers_own(job: ExternalPpoJob, folder: Path) -> str | None:
    """The function that [extra] names. A relative path counts from working_dir; others lie on the nodes."""
    option, name = "reward.remote_url", "reward_func"
    if job.engine == "verl":
        option = "reward.custom_reward_function.path"
        name = str(job.extra.get("reward.custom_reward_function.name", "compute_score"))
    file = str(job.extra.get(option))
    if not file.endswith(".py") or file.startswith("/") or "://" in file or "{" in file:
        return None
    root = local(job.working_dir, folder)
    if not (path := root and local(file, root)) or not path.is_file():
        return f"extra.{option} is {file}, which is not in working_dir; set that to the folder that has it"
    if any(key.lstrip("+").startswith("reward.reward_manager.") for key in job.extra):
        return None  # a manager decides how the function is called
    problem = _check_function(path, name, job.engine)
    return problem and f"the reward function {file}:{name} {problem}"


@functools.cache  # the runs of a sweep share their files
def _check_rows(
    path: Path, _changed: int, name: str, keys: str, needs_answer: bool, columns: tuple[str, ...]
) -> str | None:
    data, place = Data.model_validate_json(keys), None
    try:
        for place, row in rows.read_rows(path, name, data.prompt):
            check_row(row, data, needs_answer)
            if lacking := [column for column in columns if column not in row]:
                return f"{name}, {place}: verl's own rewards need a column {lacking[0]!r}; add a [reward]"
    except BadRow as problem:
        return f"{name}, {place}: {problem}"
    except BadInput as error:
        return str(error)
    return None if place else f"{name} has no rows; add at least one prompt"


def _check_function(path: Path, name: str, caller: str) -> str | None:
    """What only running the file could tell, such as a decorator's effect, is checked on the nodes."""
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        return f"is not valid Python: {error}; correct it"
    functions = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    function = functions.get(name)
    others = (node for node in ast.walk(tree) if node is not function)
    if any(_binds(node) in (name, "*") for node in others) or (function and function.decorator_list):
        return None
    if function is None:
        return f"does not exist; the file's functions are: {', '.join(functions) or 'none'}"
    takes, wanted = function.args, ARGUMENTS[caller]
    if caller == "verl":  # it passes them by name, may add others, and can await
        fits = bool(takes.kwarg) or {*wanted} <= {each.arg for each in takes.args + takes.kwonlyargs}
    elif isinstance(function, ast.AsyncFunctionDef):
        return "is async; make it a plain function"
    else:
        most = len(takes.posonlyargs + takes.args)
        fits = most - len(takes.defaults) <= len(wanted) and (most >= len(wanted) or bool(takes.vararg))
        fits &= None not in takes.kw_defaults
    return None if fits else f"takes ({ast.unparse(takes)}); make it take ({', '.join(wanted)})"


def _binds(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    return getattr(node, "asname", None) or getattr(node, "name", None)
