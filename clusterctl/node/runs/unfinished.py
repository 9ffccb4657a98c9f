"""Finds the runs that have not ended, and resubmits or stops those that lost their runner.

It runs on the head.
"""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path

from ..files import file_io
from ..jobs import terminal
from . import accounts, run_state
from .run_state import RunState


def find(runs: str, cluster: str) -> list[tuple[Path, RunState]]:
    """Returns the folder and the state of each of the cluster's runs that has not ended, oldest first.

    Several clusters may share the folder `runs`, so other clusters' runs are left out.
    """
    states = run_state.look_all(runs, cluster)
    folders = accounts.runs(runs)
    found = []
    for run_id, state in states.items():
        if state["status"] in run_state.LIVE and state.get("cluster") == cluster and run_id in folders:
            found.append((folders[run_id], state))
    return sorted(found, key=lambda entry: entry[1]["queued"])


def priorities(path: str, run_ids: list[str]) -> dict[str, int]:
    """Returns the queue priority in each of these runs' job.json. A run with no priority is left out."""
    runs = accounts.runs(path)
    found = {}
    for run_id in run_ids:
        if run_id not in runs:
            continue
        job = file_io.read_json(runs[run_id] / "job.json").get("job")
        if isinstance(job, dict) and isinstance(job.get("priority"), int):
            found[run_id] = job["priority"]
    return found


def orphans(runs: str, cluster: str) -> list[tuple[Path, RunState]]:
    """Returns the runs whose runner went down with the head."""
    return [(folder, state) for folder, state in find(runs, cluster) if state.get("orphaned")]


def revive(found: list[tuple[Path, RunState]], python: str, env: dict[str, str], dashboard: str) -> None:
    """Resubmits runs that a restart of the head interrupted.

    Each run is submitted by the copy of clusterctl in its own folder, which knows that folder's format.
    """
    command = [python, "-B", "-m", "clusterctl.runner.revive", dashboard]
    for folder, state in found:
        if terminal.is_shell(state.get("settings")):  # an interactive shell cannot be resumed
            run_state.abandon(str(folder), state["submission"], run_state.FAILED, run_state.LOST)
        elif (folder / "code/clusterctl").exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(command, cwd=folder / "code", env=env, timeout=300)
        else:
            message = "the run could not be resubmitted after the head restarted: its `code` folder is gone"
            run_state.abandon(str(folder), state["submission"], run_state.FAILED, message)


def abandon(runs: str, cluster: str) -> list[str]:
    """Marks the unfinished runs that have no runner as STOPPED, so that no head resubmits them.

    Returns the IDs of those runs.
    """
    message = "the cluster was down, or taken down"
    stopped = []
    for folder, state in find(runs, cluster):
        if run_state.abandon(str(folder), state["submission"], run_state.STOPPED, message):
            stopped.append(folder.name)
    return stopped
