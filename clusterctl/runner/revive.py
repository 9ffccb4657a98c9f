"""Submits a run again after its head was restarted. The supervisor calls this in the run's `code` folder."""

import io
import json
import os
import sys
import time
import zipfile
from pathlib import Path
from typing import cast

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node import Refusal
from clusterctl.node.files import file_io
from clusterctl.node.runs import ray_packages, run_state

MAX_REVIVALS = 5  # a job may itself be what brings the head down
START_SECONDS = 240


def revive(run: Path, dashboard: str) -> None:
    """Submits a run again if a restart of the head has orphaned it, or marks it FAILED if it cannot go on.

    A Refusal means that Ray does not answer at the moment.
    """
    state = run_state.read(run)
    orphaned = run_state.look(str(run), state.get("cluster")).get("orphaned")
    if not orphaned:
        return

    cause = _submit(run, state, dashboard)
    if cause:
        message = f"it was not started again after a restart of the head: {cause}"
        run_state.abandon(str(run), state["submission"], protocol.FAILED, message)


def _submit(run: Path, state: run_state.RunState, dashboard: str) -> str | None:
    """Submits the run's stored spec and code to Ray, and waits until the new runner has taken the run.

    Returns the reason if the run cannot go on, and otherwise None.
    """
    if state["status"] == protocol.RUNNING and state["restarts"] >= MAX_REVIVALS:
        return f"the head was restarted {state['restarts'] + 1} times while the run was running"

    spec = cast(RunSpec, file_io.read_json(run / protocol.SPEC_FILE))
    if not spec:
        return f"its {protocol.SPEC_FILE} is missing or damaged"

    spec |= {"revivals": 1, "after": state["submission"], "submission": f"{spec['id']}-{os.urandom(4).hex()}"}
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
    name = ray_packages.name_for(spec["id"])
    package = ray_packages.with_texts(_package(run / protocol.CODE), protocol.package_texts(spec))
    ray_packages.upload(dashboard, token, name, package)

    request = json.dumps(protocol.job_request(spec, f"gcs://{name}")).encode()
    ray_packages.ask_ray("POST", f"{dashboard}/api/jobs/", token, request)

    deadline = time.monotonic() + START_SECONDS  # the next run must not overtake this one
    while run_state.read(run) == state and time.monotonic() < deadline:
        job = json.loads(ray_packages.ask_ray("GET", f"{dashboard}/api/jobs/{spec['submission']}", token))
        if job["status"] not in protocol.LIVE:
            time.sleep(run_state.HEAD_SECONDS)  # if the head is going down again, this process ends too
            return str(job["message"])
        time.sleep(0.2)
    return None


def _package(code: Path) -> bytes:
    """Returns the run's `code` folder as a zip archive."""
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in file_io.tree(code):
            archive.write(code / name, name)
    return package.getvalue()


if __name__ == "__main__":
    try:
        revive(Path.cwd().parent, sys.argv[1])
    except Refusal as error:
        sys.exit(f"{Path.cwd().parent.name} will be submitted again later: {error}")
