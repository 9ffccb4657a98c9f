"""Implements `try`, which runs a job's data and reward on a few rows on this machine.

The trial runs in a temporary folder that holds exactly the files which would be shipped with the job.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from clusterctl.common.config import keys
from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.errors import BadInput, Error
from clusterctl.runner.launch import trial


def can_try(job: Job) -> bool:
    """Whether `try` applies to the job, which it does if our own code reads the job's data."""
    return isinstance(job, TrainJob) and not job.reads_data_itself


def try_job(loaded: LoadedJob, response: str | None) -> dict[str, Any]:
    """Tries the job's data and reward in a subprocess, and returns the tried `rows` and the `warnings`."""
    job = loaded.job
    if not can_try(job):
        raise BadInput(f'{loaded.place}: `try` needs a job with [data] and a [reward], or with task = "sft"')
    if loaded.problems:
        raise BadInput(f"{loaded.place}: {loaded.problems[0]}")

    with tempfile.TemporaryDirectory(prefix="clusterctl-try-") as name:
        _lay_out_files(loaded, Path(name))
        env = os.environ | job.env | {"PYTHONPATH": name}
        request = {"job": job.model_dump(mode="json"), "response": response, "on_laptop": True}
        result, lines = trial.run(sys.executable, request, env, Path(name))

    warnings = list(loaded.warnings)
    for line in lines:
        if line.startswith(protocol.WARNING):
            warnings.append(line.removeprefix(protocol.WARNING))
        else:
            console.say(line, "dim")
    if "error" in result:
        kind = BadInput if result.get("exit_code") == BadInput.exit_code else Error
        raise kind(f"{loaded.place}: {result['error']}")
    warnings = [re.sub(r"^inputs/data\.[\w.]+/", "", warning) for warning in warnings]
    return {"rows": result["rows"], "warnings": list(dict.fromkeys(warnings))}


def _lay_out_files(loaded: LoadedJob, folder: Path) -> None:
    """Copies the job's shipped files into `folder`. Data and models may be large, so they are symlinked."""
    inputs = keys.marked(type(loaded.job), keys.NamesInput)
    maybe_large = tuple(f"inputs/{key}" for key, marker in inputs.items() if marker.kind != "code")
    for shipped, file in loaded.job_files.files.items():
        copy = folder / shipped
        copy.parent.mkdir(parents=True, exist_ok=True)
        if shipped.startswith(maybe_large):
            copy.symlink_to(file.absolute())
        else:
            shutil.copy(file, copy)
