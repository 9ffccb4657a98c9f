"""Loads a source as a trainer does."""

import tempfile
from pathlib import Path

from clusterctl.common.config.job_classes import builtin_job
from clusterctl.common.data.model_files import ModelReader
from clusterctl.common.data.prompts import PromptBuilder
from clusterctl.common.data.sets import load_sets
from clusterctl.common.data.tokenizer import from_transformers


def own(tokenizer):
    """Ours, of one of transformers'."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text("{}")
        return from_transformers(tokenizer, ModelReader("model", Path(folder), online=False))


def job_of(data, task="ppo", needs_answer=False, **tables):
    reward = {"rule": "math"} if needs_answer else {"function": "r.py:score"}
    more = {"reward": reward} if task == "ppo" else {}
    return builtin_job({"task": task, "model": {"path": "a/b"}, "data": data} | more | tables)


def sets_of(job, tokenizer):
    tokenizer = own(tokenizer) if hasattr(tokenizer, "save_pretrained") else tokenizer
    return load_sets(job, PromptBuilder(job.data, tokenizer, for_agent=bool(job.agent)))


def load_prompts(data, tokenizer, task="ppo", needs_answer=False):
    return sets_of(job_of(data, task, needs_answer), tokenizer).train
