"""`python -m clusterctl.bridge COMMAND...` runs an OpenRLHF or verl job on the head.

It converts the job's data, runs the trainer's command, and collects the trained model.
"""

import contextlib
import json
import os
import sys
from functools import partial
from pathlib import Path

import ray

from clusterctl.bridge import convert, hooks, hub_models, logs, reward_model
from clusterctl.bridge.collect import collect
from clusterctl.bridge.process import TrainerProcess
from clusterctl.common.config import job_classes
from clusterctl.common.config.external import ExternalJob, ExternalPpoJob, SftJob
from clusterctl.common.config.keys import NamesInput, marked
from clusterctl.common.config.sources import local_path
from clusterctl.common.data import hub, lora_merge
from clusterctl.common.runfolder import protocol, record
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal
from clusterctl.runner.copies.mirror import Mirror
from clusterctl.runner.nodes import names, pinned


def prepare(job: ExternalJob, folder: Path) -> int | None:
    """Checks the job's reward and converts its data, before any GPU is in use.

    Returns the number of training steps, or None if it is not known.
    """
    if job.reads_data_itself:
        return job.train.steps
    if isinstance(job, ExternalPpoJob) and job.reward and job.reward.model:
        reward_model.check(job, job.reward.model)
    return convert.write(job, convert.tokenizer_of("model.path", job.model.path), folder / protocol.CONVERTED)


def resolve(job: ExternalJob, key: str, nodes: list[str]) -> str:
    """Returns the path on the nodes of the model or data that a job key names, downloading it if needed.

    `key` is like "model.path", or "data.train.2" for the second of several sources. The path must be the same
    on all nodes, since the trainer's command holds only one.
    """
    table, name, *number = key.split(".")
    source = job.data.sources[int(number[0]) - 1] if number else getattr(getattr(job, table), name)
    is_model = table != "data"

    find = ray.remote(_find)
    calls = [find.options(**pinned(node)).remote(source, is_model) for node in nodes]
    paths = {str(path) for path in ray.get(calls, timeout=hub_models.DOWNLOAD_SECONDS)}
    if len(paths) > 1:
        raise BadInput(f"{key} is at {' and '.join(sorted(paths))} on different nodes; put it at one path")
    return paths.pop()


def _find(source: str, is_model: bool) -> Path:
    """Runs on a node, and returns the local path of a model or a data set, downloading it if needed."""
    if is_model:
        return lora_merge.rounded_copy(hub.model_folder(source))
    return local_path(source) or hub.modelscope_data_folder(source)


def metrics_of(job: ExternalJob, folder: Path, steps: int | None) -> logs.MetricsWriter:
    """Returns the object that parses this job's trainer output and writes the run's metrics.jsonl."""
    if isinstance(job, SftJob):
        return logs.MetricsWriter(folder / protocol.METRICS, logs.openrlhf_sft, steps)
    limit = job.extra.get("data.max_response_length", job.rollout.longest_response)
    read = partial(logs.verl, max_new_tokens=limit) if job.engine == "verl" else logs.openrlhf_ppo
    return logs.MetricsWriter(folder / protocol.METRICS, read, steps, job.rollout.warn_cut_off)


def run(job: ExternalJob, command: list[str], folder: Path) -> int:
    """Prepares an OpenRLHF or verl job, runs its trainer and collects the model. Returns the exit status."""
    steps = prepare(job, folder)

    ray.init(log_to_driver=False, logging_level="error")
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    mirror = Mirror(folder)
    # Every node gets the converted data, since the trainer's controller may run on any of them.
    mirror.lend([*names().values()], only=(protocol.CONVERTED,))

    command = hub_models.with_folders(command, job, nodes)
    for placeholder, path in _paths_for(command, job, folder, nodes).items():
        command = [word.replace(placeholder, path) for word in command]

    trainer = TrainerProcess(hooks.wrapped(command, steps), metrics_of(job, folder, steps))
    code = trainer.finish(mirror.relay_stop)
    if code == 0:
        collect(job.engine, folder, mirror)
    return code


def _paths_for(command: list[str], job: ExternalJob, folder: Path, nodes: list[str]) -> dict[str, str]:
    """Returns the real path for each placeholder in the trainer's command, such as {run} or {model.path}."""
    paths = {"{run}": str(folder), "{home}": str(Path.home())}

    numbered_keys = [f"data.train.{number + 1}" for number in range(len(job.data.sources))]
    for key in [*marked(type(job), NamesInput), *numbered_keys]:
        placeholder = "{" + key + "}"
        if placeholder in " ".join(command):
            paths[placeholder] = resolve(job, key, nodes)

    # For a model that comes from an earlier run, `resolve` also copies it to the nodes that lack it.
    stored_job = json.loads((folder / protocol.JOB).read_bytes())
    for key, origin in stored_job.get("sources", {}).items():
        paths[origin["path"]] = resolve(job, key, nodes)
    return paths


def main() -> int:
    """Runs the job of the current run folder, and records the message of an expected error there."""
    folder = Path(os.environ[protocol.RUN_DIR])
    job = job_classes.external_job(record.running_job(folder))
    try:
        return run(job, sys.argv[1:], folder)
    except (Error, Refusal, OSError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", error)  # Ray wraps an error that was raised on another node
        message = str(cause)
        if isinstance(cause, PermissionError):
            message += f". {job.engine} needs the run folder's path on every node; set cluster.storage"
        with contextlib.suppress(OSError):  # the disk may be full
            (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
        print(f"error: {message}", flush=True)
        return protocol.EXIT_FATAL if isinstance(cause, BadInput | PermissionError) else 1


if __name__ == "__main__":
    sys.exit(main())
