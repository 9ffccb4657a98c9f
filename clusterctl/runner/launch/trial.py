"""Tests a job's data and reward, by running clusterctl.rewards.trial in a process of its own.

That module needs the job's libraries, which the runner does not have.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from clusterctl.common.runfolder import protocol, record

SECONDS = 1800  # the trial may download a data set, and the reward's file may load a model


def run(
    python: str,
    request: dict[str, Any],
    env: dict[str, str],
    folder: Path,
    cancelled: Callable[[], object] = lambda: False,
    meanwhile: Callable[[], object] = lambda: None,
) -> tuple[dict[str, Any], list[str]]:
    """Runs the trial in `folder`, and returns its result and the lines that it printed.

    `meanwhile` is called once while the trial runs. The trial is killed when `cancelled` returns true.
    """
    with tempfile.TemporaryDirectory(prefix="clusterctl-trial-") as name:
        asked = Path(name, "request")
        result = Path(name, "result")
        output = Path(name, "output")
        asked.write_text(json.dumps(request | {"job": record.pinned_job(request)}), "utf-8")

        env = env | {protocol.RUN_DIR: name}  # a reward may read and write its run's folder
        Path(name, protocol.JOB).write_text(json.dumps({"format": protocol.FORMAT, "job": request["job"]}))
        for empty in (protocol.METRICS, protocol.SAMPLES, protocol.LOG):
            Path(name, empty).touch()

        with output.open("wb") as out:
            command = [python, "-BPm", "clusterctl.rewards.trial", str(asked), str(result)]
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out}
            process = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)

        deadline = monotonic() + SECONDS
        try:
            meanwhile()
            while process.poll() is None and monotonic() < deadline and not cancelled():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.3)
            ending = "did not end in time" if process.returncode is None else "crashed"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        lines = output.read_text("utf-8", "replace").splitlines()
        if process.returncode or not result.exists():
            return {"error": "\n".join([f"the trial of data and reward {ending}", *lines[-1:]])}, lines
        return json.loads(result.read_bytes()), lines
