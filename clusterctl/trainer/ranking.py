"""A digest of all that decides a policy's score. Only scores with the same digest are ranked together."""

import hashlib
import re
from pathlib import Path

from clusterctl.common.config import sources
from clusterctl.common.config.train_job import TrainJob
from clusterctl.node.files import contents


def ranking_digest(job: TrainJob, rows: str) -> str:
    """Returns a digest of the score's name and direction, the reward, the agent's code and the scored rows.

    `rows` is the digest of those rows. Checkpoints store the result, so its inputs must keep their form.
    """
    reward_keys = None
    code_sources = []
    model = None
    if job.reward:
        reward_keys = job.reward.model_dump(include={"rule", "function", "model", "url"})
        if job.reward.function:
            code_sources.append(job.reward.function)
        if job.reward.model:
            model = sources.local_path(job.reward.model)
    if job.agent:
        code_sources.append(job.agent.source)

    parts: list[object] = [job.score, job.checkpoint.order, reward_keys, rows]
    for source in code_sources:
        file_source, _, _ = source.rpartition(":")
        file = sources.local_path(file_source)
        if file and file.is_file():
            parts.append(_code_and_its_inputs(file, job.env))
    if model:
        parts.append(contents.of_files(contents.files_of(model, contents.MODEL), contents.MODEL))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _code_and_its_inputs(main: Path, variables: dict[str, str]) -> object:
    """Describes a file of code, the modules that it imports from its folder, and what they seem to read.

    That is the files and the environment variables whose names appear in the code.
    """
    modules = contents.files_of(main, contents.CODE)
    text = "\n".join(module.read_text("utf-8", "replace") for module in modules.values())

    named = {}
    for path in set(re.findall(r"""["'](\w[\w./-]{0,200})["']""", text)):
        if (main.parent / path).is_file():
            named[path] = main.parent / path

    words = set(re.findall(r"\w+", text))
    used = sorted((name, value) for name, value in variables.items() if name in words)
    return contents.of_files(modules | named, contents.DATA), used
