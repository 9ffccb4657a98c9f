"""`python -m clusterctl.bridge COMMAND...`: prepares a job for its trainer, runs that, and collects."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import ray

from clusterctl.bridge import convert, hooks, logs, reward_model
from clusterctl.bridge.collect import collect
from clusterctl.bridge.process import Trainer
from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.sources import local_path
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import load_scorer
from clusterctl.runner import mirror, protocol
from clusterctl.trainer import hub

Job = ExternalPpoJob | SftJob
SOURCES = ("model.path", "reward.model", "data.train", "data.eval")
DOWNLOAD_SECONDS = 4 * 3600


def prepare(job: Job, folder: Path) -> int | None:
    """Find the faults of the data and the reward before a GPU is taken. Returns the steps, if known."""
    if isinstance(job, ExternalPpoJob):
        if job.reward is None:
            return job.train.steps
        if job.reward.model:
            reward_model.check(job, job.reward.model)
        else:
            load_scorer(job.reward).close()
    return convert.write(job, convert.tokenizer_of("model.path", job.model.path), folder / protocol.CONVERTED)


def resolve(job: Job, key: str, nodes: list[str]) -> str:
    """The path of a source that the trainer cannot find by its name. It must be the same on every node."""
    table, name = key.split(".")
    source = getattr(getattr(job, table), name)
    find = ray.remote(_find)
    calls = [find.options(**mirror.pinned(node)).remote(source, table != "data") for node in nodes]
    paths = set(ray.get(calls, timeout=DOWNLOAD_SECONDS))
    if len(paths) > 1:
        raise BadInput(f"{key} lies at {' and '.join(sorted(paths))} on different nodes; put it at one path")
    return paths.pop()


def _find(source: str, is_model: bool) -> str:
    return str(
        hub.model_folder(source) if is_model else local_path(source) or hub.modelscope_data_folder(source)
    )


def metrics_of(job: Job, folder: Path, steps: int | None) -> logs.Metrics:
    if isinstance(job, SftJob):
        return logs.Metrics(folder / protocol.METRICS, logs.openrlhf_sft, steps)
    limit = job.extra.get("data.max_response_length", job.rollout.max_new_tokens)
    read = partial(logs.verl, max_new_tokens=limit) if job.engine == "verl" else logs.openrlhf_ppo
    return logs.Metrics(folder / protocol.METRICS, read, steps, job.rollout.warn_cut_off)


def living(away: list[mirror.Remote]) -> list[mirror.Remote]:
    """An idle node may have gone."""
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return [there for there in away if there.node in alive]


def run(job: Job, command: list[str], folder: Path) -> int:
    steps = prepare(job, folder)
    ray.init(log_to_driver=False, logging_level="error")
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    away = [there for there in mirror.on_nodes(folder, nodes).values() if there]
    here = mirror.Folder(str(folder))
    for there in away:  # Ray may put the trainer's controller on any node
        there.delete(protocol.STOP)
        mirror.copy(here, there, only=(protocol.CONVERTED,))
    named = {f"{{{key}}}": resolve(job, key, nodes) for key in SOURCES if f"{{{key}}}" in " ".join(command)}
    for mark, path in ({"{run}": str(folder)} | named).items():
        command = [word.replace(mark, path) for word in command]

    def stop_asked() -> bool:
        asked = (folder / protocol.STOP).exists()
        for there in living(away) if asked else ():
            mirror.copy(here, there, only=(protocol.STOP,))
        return asked

    code = Trainer(hooks.wrapped(command, steps), metrics_of(job, folder, steps)).finish(stop_asked)
    if code == 0:
        collect(job.engine, folder, living(away))
    return code


def main() -> int:
    folder = Path(os.environ[protocol.RUN_DIR])
    document = json.loads((folder / protocol.JOB).read_bytes())["job"]
    job = (
        SftJob.model_validate(document)
        if document["task"] == "sft"
        else ExternalPpoJob.model_validate(document)
    )
    try:
        return run(job, sys.argv[1:], folder)
    except (Error, OSError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", error)  # of a failure on another node
        message = str(cause)
        if isinstance(cause, PermissionError):
            message += f". {job.engine} needs the run folder's path on every node; set cluster.storage"
        (folder / protocol.ERROR).write_text(message + "\n", encoding="utf-8")
        print(f"error: {message}", flush=True)
        return protocol.EXIT_FATAL if isinstance(cause, BadInput | PermissionError) else 1


if __name__ == "__main__":
    sys.exit(main())
