"""The names and exit statuses on which the control side, the runner and the trainer agree."""

import base64
import json
from typing import Any

FORMAT = 1  # of a run folder, stored in its job.json and state.json

ORDER = "CLUSTERCTL_ORDER"  # the variable in which `submit` tells the runner what to run: JSON in base64

# A run's statuses: Ray's words, and QUEUED.
PENDING, QUEUED, RUNNING = LIVE = ("PENDING", "QUEUED", "RUNNING")
SUCCEEDED, FAILED, STOPPED = ("SUCCEEDED", "FAILED", "STOPPED")

# Variables that the runner gives the engine.
RUN_DIR = "CLUSTERCTL_RUN_DIR"
START = "CLUSTERCTL_START"
FRESH = "fresh"  # a new run
RESUME = "resume"  # `submit --resume`: no checkpoint is an error
RETRY = "retry"  # after a failure: from the checkpoint, or from step 0 if none was due yet

# Files in a run folder.
JOB = "job.json"  # {"format": FORMAT, "job": the resolved job, ...}
STATE = "state.json"
LOG = "log.txt"  # the engine's stdout and stderr
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
CHECKPOINTS = "checkpoints"
MODEL = "model"
CODE = "code"
CONVERTED = "converted"  # the data and the reward, as another project's trainer reads them
LOCK = ".lock"  # held by the runner
ORDER_FILE = ".order.json"  # kept for submitting the run again after a restart of the head
STOP = "stop"  # its presence asks the engine to save and leave with EXIT_STOPPED
ERROR = "error.txt"  # the engine's own account of its failure, shown to the user in place of the log

# The engine's exit statuses. Any other that is not 0 is a failure worth another try.
EXIT_FATAL = 64  # a retry cannot help: bad data, a reward that raises
EXIT_STOPPED = 65

# Lines of the engine's output that begin so are shown in the live view.
NOTE = "note: "
WARNING = "warning: "

RUN = "clusterctl_run"  # in the metadata of the runner's Ray job: the run's ID
BOOT = "exec python3 clusterctl/node/boot.py"  # runs its arguments with Ray's own Python


def encode(value: object) -> str:
    """Safe from the shell, and from Ray's expansion of variables."""
    return base64.b64encode(json.dumps(value).encode()).decode()


def job_request(order: dict[str, Any], package: str) -> dict[str, Any]:
    """What Ray's Jobs API is sent to start the runner on `order`."""
    runtime_env = order["runtime_env"]
    variables = runtime_env.get("env_vars", {}) | {ORDER: encode(order)}
    return {
        "entrypoint": f"{BOOT} -m clusterctl.runner",
        "submission_id": order["submission"],
        "runtime_env": runtime_env | {"working_dir": package, "env_vars": variables},
        "metadata": {RUN: order["id"], "name": order["job"]["name"]},
    }
