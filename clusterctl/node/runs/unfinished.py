"""Finds, revives and abandons the runs that have not ended. It runs on the head."""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path

from ..files import file_io
from ..jobs import terminal
from . import accounts, run_state
from .run_state import RunState


def find(runs: str, cluster: str) -> list[tuple[Path, RunState]]:
    """Returns the folders and states of `cluster`'s live runs, oldest first. Clusters may share `runs`."""
    states = run_state.look_all(runs, cluster)
    folders = accounts.runs(runs)
    found = [
        (folders[name], state)
        for name, state in states.items()
        if state["status"] in run_state.LIVE and state.get("cluster") == cluster and name in folders
    ]
    return sorted(found, key=lambda entry: entry[1]["queued"])


def priorities(path: str, run_ids: list[str]) -> dict[str, int]:
    """Returns the priority of each of these runs below `path` that has one."""
    runs = accounts.runs(path)
    jobs = {name: file_io.read_json(runs[name] / "job.json").get("job") for name in run_ids if name in runs}
    found = {name: job.get("priority") for name, job in jobs.items() if isinstance(job, dict)}
    return {name: priority for name, priority in found.items() if isinstance(priority, int)}


def orphans(runs: str, cluster: str) -> list[tuple[Path, RunState]]:
    """Returns the runs whose runner went down with the head."""
    return [(folder, state) for folder, state in find(runs, cluster) if state.get("orphaned")]


def revive(found: list[tuple[Path, RunState]], python: str, env: dict[str, str], dashboard: str) -> None:
    """Submit runs again, each with the copy of clusterctl that was shipped with it and knows its folder."""
    command = [python, "-B", "-m", "clusterctl.runner.revive", dashboard]
    for folder, state in found:
        if terminal.is_shell(state.get("settings")):  # its session has ended with the head
            run_state.abandon(str(folder), state["submission"], run_state.FAILED, run_state.LOST)
        elif (folder / "code/clusterctl").exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(command, cwd=folder / "code", env=env, timeout=300)
        else:
            message = "it was not started again after a restart of the head: its folder `code` is gone"
            run_state.abandon(str(folder), state["submission"], run_state.FAILED, message)


def abandon(runs: str, cluster: str) -> list[str]:
    """Mark the runs that have no runner as stopped, so that no head revives them. Returns their IDs."""
    ending = run_state.STOPPED, "the cluster was down, or taken down"
    found = find(runs, cluster)
    return [at.name for at, state in found if run_state.abandon(str(at), state["submission"], *ending)]
