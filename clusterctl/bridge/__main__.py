"""`python -m clusterctl.bridge COMMAND...`: prepares a job for its trainer, runs that, and collects."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ray
import transformers

from clusterctl.bridge import convert, logs
from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.sources import local_path
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import adapters, load_scorer
from clusterctl.runner import mirror, protocol
from clusterctl.trainer import hub, records

Job = ExternalPpoJob | SftJob
SOURCES = ("model.path", "reward.model", "data.train", "data.eval")
DOWNLOAD_SECONDS = 4 * 3600
GRACE_SECONDS = 20
ENVIRONMENT = dict(os.environ)  # as it is before this process connects to Ray


def prepare(job: Job, folder: Path) -> int | None:
    """Find the faults of the data and the reward before a GPU is taken. Returns the steps, if known."""
    if isinstance(job, ExternalPpoJob) and job.reward is None:
        return job.train.steps
    if isinstance(job, ExternalPpoJob) and job.reward and not job.reward.model:
        load_scorer(job.reward).close()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(hub.model_folder(job.model.path))
    except (OSError, ValueError) as error:
        raise BadInput(f"model.path: transformers cannot load {job.model.path}: {error}") from None
    return convert.write(job, tokenizer, folder / protocol.CONVERTED)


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


def train(command: list[str], metrics: logs.Metrics, folder: Path) -> int:
    """Neither trainer can save on request, so a stop just ends it."""
    trainer = subprocess.Popen(
        [sys.executable if command[0] == "python" else command[0], *command[1:]],
        # Both pass Ray some variables of their own, which it would refuse if the job set them too.
        env=ENVIRONMENT | {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1", "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    failures: list[str] = []

    def relay() -> None:
        for line in trainer.stdout or ():
            print(line, end="", flush=True)
            metrics.take(line)
            if found := re.search(f'{adapters.FAILED}(".*")', line):
                failures.append(json.loads(found[1]))

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    while not failures and not (folder / protocol.STOP).exists():
        with contextlib.suppress(subprocess.TimeoutExpired):
            trainer.wait(0.2)
            break
    stopped = trainer.poll() is None
    trainer.send_signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        trainer.wait(GRACE_SECONDS)
    trainer.kill()
    reader.join(5)
    if failures:
        raise BadInput(failures[0])
    if stopped:
        records.warn("this trainer cannot save on request; a resume goes on from its last checkpoint")
    return protocol.EXIT_STOPPED if stopped else trainer.wait() and 1


def collect(job: Job, folder: Path, away: list[mirror.Remote]) -> None:
    """Bring the model from the node of rank 0. verl leaves it in its last checkpoint."""
    here, name = mirror.Folder(str(folder)), protocol.MODEL
    if job.engine == "verl" and not job.train.lora_rank:
        saved = [
            *here.tree(protocol.CHECKPOINTS),
            *(f for far in away for f in far.tree(protocol.CHECKPOINTS)),
        ]
        steps = [int(found[1]) for file in saved if (found := re.search(r"/global_step_(\d+)/", file))]
        name = f"{protocol.CHECKPOINTS}/global_step_{max(steps, default=0)}/actor/huggingface"
    for there in away:
        mirror.copy(there, here, only=(name,))
        there.delete(protocol.MODEL)
        there.delete(protocol.CONVERTED)
    if name != protocol.MODEL and (folder / name).exists():
        here.delete(protocol.MODEL)
        (folder / name).rename(folder / protocol.MODEL)


def run(job: Job, command: list[str], folder: Path) -> int:
    steps = prepare(job, folder)
    ray.init(log_to_driver=False, logging_level="error")
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    away = [there for there in mirror.on_nodes(folder, nodes).values() if there]
    for there in away:  # Ray may put the trainer's controller on any node
        mirror.copy(mirror.Folder(str(folder)), there, only=(protocol.CONVERTED,))
    named = {f"{{{key}}}": resolve(job, key, nodes) for key in SOURCES if f"{{{key}}}" in " ".join(command)}
    for mark, path in ({"{run}": str(folder)} | named).items():
        command = [word.replace(mark, path) for word in command]
    read = logs.verl if job.engine == "verl" else logs.openrlhf_ppo
    if isinstance(job, SftJob):
        passes = job.batch // ((job.placement.learners or 1) * (job.train.micro_batch or 1))
        read = logs.SftBar(max(1, passes), (steps or 1) // (job.train.epochs or 1))
    cut_off = 1 if isinstance(job, SftJob) else job.rollout.warn_cut_off
    code = train(command, logs.Metrics(folder / protocol.METRICS, read, steps, cut_off), folder)
    if code == 0:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}  # an idle node may have gone
        collect(job, folder, [there for there in away if there.node in alive])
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
