"""On the head: the runs that had not ended when Ray did."""

from __future__ import annotations

import contextlib
import subprocess
import time
from pathlib import Path
from typing import Any

from . import files


def find(runs: str, cluster: str) -> list[tuple[Path, dict[str, Any]]]:
    """Their folders and states, oldest first. Clusters may share a folder of runs."""
    found = [
        (Path(runs).expanduser() / name, state)
        for name, state in files.documents(runs, "state.json").items()
        if (state.get("format"), state.get("cluster")) == (1, cluster)
        and state.get("status") in ("QUEUED", "RUNNING")
    ]
    return sorted(found, key=lambda entry: entry[1]["queued"])


def ids(runs: str, cluster: str) -> list[str]:
    return [folder.name for folder, _ in find(runs, cluster)]


def revive(
    found: list[tuple[Path, dict[str, Any]]], python: str, env: dict[str, str], dashboard: str
) -> None:
    """Each run is submitted again by its own code, which knows the format of its folder."""
    for folder, _ in found:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = [python, "-B", "-m", "clusterctl.runner.revive", dashboard]
            subprocess.run(command, cwd=folder / "code", env=env, timeout=300)


def abandon(runs: str, cluster: str) -> list[str]:
    """Mark them as stopped, so that the next head does not take them up. Returns their IDs."""
    found = find(runs, cluster)
    for folder, state in found:
        ending = {"status": "STOPPED", "message": "the cluster was down, or taken down", "ended": time.time()}
        files.write_json(folder / "state.json", {**state, **ending})
    return [folder.name for folder, _ in found]
