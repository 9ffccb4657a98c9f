"""The names and exit statuses on which the control side, the runner and the trainer agree."""

import base64
import json
from typing import Any

from clusterctl.common.runfolder import record
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.jobs import job_variables
from clusterctl.node.runs import run_state, run_storage

FORMAT = run_state.FORMAT  # of a run folder, stored in its job.json and state.json

PACKAGED_SPEC = f"{job_variables.FOLDER}/order.json"  # in the package: the runner's RunSpec

# Protocol, not to be reworded: begins the exit message of a runner that may not take the run.
REFUSED = "clusterctl refused: "

LIVE = run_state.LIVE
PENDING, QUEUED, RUNNING = LIVE
SUCCEEDED, FAILED, STOPPED = run_state.ENDED

# Variables that the runner gives the engine.
RUN_DIR = "CLUSTERCTL_RUN_DIR"
HEAD = "CLUSTERCTL_HEAD"  # Ray's address, in every process of a job that takes a model from a run
SEATS = "CLUSTERCTL_SEATS"  # with `[placement.on]`: the `Seat` of each bundle, as JSON
START = "CLUSTERCTL_START"
FRESH = "fresh"  # a new run
RESUME = "resume"  # `submit --resume`: no checkpoint is an error
RETRY = "retry"  # after a failure: from the checkpoint, or from step 0 if none was due yet

# Files in a run folder.
JOB = record.JOB  # {"format": FORMAT, "job": the resolved job, ...}
STATE = run_state.COPY
LOG = "log.txt"  # the engine's stdout and stderr
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
SCORES = "scores.json"  # of an evaluation
SCORES_FORMAT = 2
SERVER = "server.json"  # where the server of `serve` listens, and whether it is ready
CHECKPOINTS = "checkpoints"
MODEL = "model"
ADAPTER = "adapter"  # LoRA's, beside the model that has it merged
CODE = "code"
CONVERTED = "converted"  # the data and the reward, as another project's trainer reads them
ATTEMPTS = "attempts"  # see runner/record/attempts.py
ATTEMPT = "attempt.json"
RANKS = "ranks"  # what a rank on another node wrote under a name that a lower rank has used
LOCK = run_storage.LOCK  # held by the runner
SPEC_FILE = ".order.json"  # the RunSpec, for submitting the run again after a restart of the head
STOPPING = ".stopping"  # a count that rises while a trainer that was asked to stop makes progress
PRIVATE = (LOCK, SPEC_FILE, STOPPING, *run_storage.SLOTS)  # the runner's files, which are never copied
STOP = run_state.STOP  # its presence asks the engine to save and leave with EXIT_STOPPED
ERROR = "error.txt"  # the engine's description of its failure, shown to the user in place of the log

# The engine's exit statuses. Any other that is not 0 is a failure worth another try.
EXIT_FATAL = 64  # a retry cannot help: bad data, a reward that raises
EXIT_STOPPED = 65

# Markers in a run's log. They are part of the stored format and must not be reworded: the laptop looks
# for them in the logs of stored runs, and of runners that an earlier release started.
NOTE = "note: "  # begins a line that the live view shows
WARNING = "warning: "  # likewise
RETRY_MARKER = "starting it again"  # in the WARNING line that separates two tries of the engine
STUCK_MARKER = "stuck: "  # begins the message of a run that makes no progress, and its WARNING line
UNSTUCK_MARKER = "it makes progress again"  # the whole of the NOTE line that withdraws that message

RUN = "clusterctl_run"  # in the metadata of the runner's Ray job: the run's ID
WITHHELD = "clusterctl-withheld-"  # begins the name of a placement group that keeps a GPU from Ray's jobs
# Runs its arguments with Ray's own Python. Without a python3, the shell's parent, Ray's actor, is one.
BOOT = 'exec "$(command -v python3 || readlink /proc/$PPID/exe)" clusterctl/node/jobs/boot.py'


def encode(value: object) -> str:
    """Returns a value as JSON in base64, which neither the shell nor Ray's expansion of variables changes."""
    return base64.b64encode(json.dumps(value).encode()).decode()


def source_runs(spec: RunSpec) -> list[str]:
    """Returns the IDs of the runs whose models this job uses through `run:`."""
    return sorted({origin["run"] for origin in spec.get("sources", {}).values()})


def package_texts(spec: RunSpec) -> dict[str, str]:
    """Returns the files, by name, that carry the spec and the job's variables in the job's package.

    They travel as files so that they appear on no command line.
    """
    return {PACKAGED_SPEC: json.dumps(spec)} | job_variables.texts(spec["job"]["env"])


def job_request(spec: RunSpec, package: str) -> dict[str, Any]:
    """Returns the request to Ray's Jobs API that starts a runner.

    `package` is the address of the uploaded package, which must hold the files from `package_texts`.
    """
    runtime_env = spec["runtime_env"]
    metadata = {RUN: spec["id"], "name": spec["job"]["name"]}
    if "owner" in spec:
        metadata["owner"] = spec["owner"]
    if "sweep" in spec:
        metadata["sweep"] = spec["sweep"]
    if spec.get("sources"):
        metadata["sources"] = " ".join(source_runs(spec))

    variables = runtime_env.get("env_vars", {}) | job_variables.for_ray(spec["job"]["env"], package)
    return {
        "entrypoint": f"{BOOT} -m clusterctl.runner",
        "submission_id": spec["submission"],
        "runtime_env": runtime_env | {"working_dir": package, "env_vars": variables},
        "metadata": metadata,
    }
