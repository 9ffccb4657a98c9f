"""What decides a policy's score. Scores are ranked together only while all of it stays the same."""

import hashlib
import re
from pathlib import Path

from clusterctl.common.config import sources
from clusterctl.common.config.train_job import TrainJob
from clusterctl.node.files import contents


def ranking_digest(job: TrainJob, rows: str) -> str:
    """`rows` is the digest of the rows that are scored."""
    reward = job.reward and job.reward.model_dump(include={"rule", "function", "model", "url"})
    parts: list[object] = [job.score, job.checkpoint.order, reward, rows]
    for source in (job.reward and job.reward.function, job.agent and job.agent.source):
        file = sources.local_path((source or "").rpartition(":")[0])
        if file and file.is_file():
            parts.append(_code_and_its_inputs(file, job.env))
    model = sources.local_path((job.reward and job.reward.model) or "")
    if model:
        parts.append(contents.of_files(contents.files_of(model, contents.MODEL), contents.MODEL))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _code_and_its_inputs(main: Path, variables: dict[str, str]) -> object:
    """Covers the modules that it imports from beside it, and the files and variables that they name."""
    modules = contents.files_of(main, contents.CODE)
    text = "\n".join(module.read_text("utf-8", "replace") for module in modules.values())
    words = set(re.findall(r"\w+", text))
    named = {}
    for path in set(re.findall(r"""["'](\w[\w./-]{0,200})["']""", text)):
        if (main.parent / path).is_file():
            named[path] = main.parent / path
    used = sorted((name, value) for name, value in variables.items() if name in words)
    return contents.of_files(modules | named, contents.DATA), used
