"""`python -m clusterctl.bridge COMMAND...`: prepares a job, runs its trainer and collects the model."""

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
    """Check the reward and convert the data before a GPU is taken. Returns the number of steps, if known."""
    if job.reads_data_itself:
        return job.train.steps
    if isinstance(job, ExternalPpoJob) and job.reward and job.reward.model:
        reward_model.check(job, job.reward.model)
    return convert.write(job, convert.tokenizer_of("model.path", job.model.path), folder / protocol.CONVERTED)


def resolve(job: ExternalJob, key: str, nodes: list[str]) -> str:
    """Return the path of a source that the trainer cannot find by name. All nodes must agree on it."""
    table, name, *number = key.split(".")
    source = job.data.sources[int(number[0]) - 1] if number else getattr(getattr(job, table), name)
    find = ray.remote(_find)
    calls = [find.options(**pinned(node)).remote(source, table != "data") for node in nodes]
    paths = {str(path) for path in ray.get(calls, timeout=hub_models.DOWNLOAD_SECONDS)}
    if len(paths) > 1:
        raise BadInput(f"{key} lies at {' and '.join(sorted(paths))} on different nodes; put it at one path")
    return paths.pop()


def _find(source: str, is_model: bool) -> Path:
    if is_model:
        return lora_merge.rounded_copy(hub.model_folder(source))
    return local_path(source) or hub.modelscope_data_folder(source)


def metrics_of(job: ExternalJob, folder: Path, steps: int | None) -> logs.MetricsWriter:
    if isinstance(job, SftJob):
        return logs.MetricsWriter(folder / protocol.METRICS, logs.openrlhf_sft, steps)
    limit = job.extra.get("data.max_response_length", job.rollout.longest_response)
    read = partial(logs.verl, max_new_tokens=limit) if job.engine == "verl" else logs.openrlhf_ppo
    return logs.MetricsWriter(folder / protocol.METRICS, read, steps, job.rollout.warn_cut_off)


def run(job: ExternalJob, command: list[str], folder: Path) -> int:
    steps = prepare(job, folder)
    ray.init(log_to_driver=False, logging_level="error")
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    copies = Mirror(folder)
    copies.lend([*names().values()], only=(protocol.CONVERTED,))  # the trainer's controller may be on any
    command = hub_models.with_folders(command, job, nodes)
    keys = [
        *marked(type(job), NamesInput),
        *(f"data.train.{number + 1}" for number in range(len(job.data.sources))),
    ]
    named = {f"{{{key}}}": resolve(job, key, nodes) for key in keys if f"{{{key}}}" in " ".join(command)}
    for key, origin in json.loads((folder / protocol.JOB).read_bytes()).get("sources", {}).items():
        named[origin["path"]] = resolve(job, key, nodes)  # copies a run's model to the nodes that lack it
    for mark, path in ({"{run}": str(folder), "{home}": str(Path.home())} | named).items():
        command = [word.replace(mark, path) for word in command]
    trainer = TrainerProcess(hooks.wrapped(command, steps), metrics_of(job, folder, steps))
    code = trainer.finish(copies.relay_stop)
    if code == 0:
        collect(job.engine, folder, copies)
    return code


def main() -> int:
    folder = Path(os.environ[protocol.RUN_DIR])
    job = job_classes.external_job(record.running_job(folder))
    try:
        return run(job, sys.argv[1:], folder)
    except (Error, Refusal, OSError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", error)  # of a failure on another node
        message = str(cause)
        if isinstance(cause, PermissionError):
            message += f". {job.engine} needs the run folder's path on every node; set cluster.storage"
        with contextlib.suppress(OSError):  # the disk may be full
            (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
        print(f"error: {message}", flush=True)
        return protocol.EXIT_FATAL if isinstance(cause, BadInput | PermissionError) else 1


if __name__ == "__main__":
    sys.exit(main())
