"""Builds the job behind `shell`, which opens an interactive terminal on a node."""

from dataclasses import replace
from pathlib import Path

from clusterctl.common.config.inventory import NODE_LABEL
from clusterctl.control.jobs import load
from clusterctl.control.plan.live_capacity import live
from clusterctl.control.runs.runs import SHELL
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.jobs import terminal


def job(target: Target, gpus: int | None, node: str | None) -> load.LoadedJob:
    """Builds the job of a shell that holds `gpus` GPUs, on `node` if that is given.

    By default it takes one GPU, if there is any. On nodes that have only NPUs, it takes NPUs.
    """
    if not target.uploader:
        raise BadInput("`shell` needs SSH to every node, so it does not work with pre-started nodes")

    alive = live(target).nodes
    nodes = [candidate for candidate in alive if node in (None, candidate.name)]
    if not nodes:
        names = ", ".join(candidate.name for candidate in alive)
        raise BadInput(f"--node is {node!r}, which is no live node of this cluster; use one of {names}")

    kind = "gpus" if any(candidate.gpus for candidate in nodes) else "npus"
    most = int(max(candidate.gpus if kind == "gpus" else candidate.devices for candidate in nodes))
    gpus = min(1, most) if gpus is None else gpus
    if not 0 <= gpus <= most:
        limit = f"{node} has" if node else "no node has more than"
        raise BadInput(f"--gpus is {gpus}, but {limit} {most}; ask for 0 to {most}")

    document = {
        "engine": "command",
        "name": SHELL,
        "command": f"exec python -m {terminal.__name__} {gpus}",
        "driver": {kind: gpus, "labels": {NODE_LABEL: node} if node else {}},
        "recovery": {"stall": 0},
    }
    loaded = load.make(document, (), Path(), SHELL)
    return replace(loaded, settings=[terminal.ShellSetting(gpus).stored()])
