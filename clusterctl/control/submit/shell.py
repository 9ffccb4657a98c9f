"""Makes the job of `shell`."""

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
    """Without a number, it takes one GPU if there is any. On nodes that have only NPUs, it takes those."""
    if not target.uploader:
        raise BadInput("`shell` reaches its node over SSH, so it needs a cluster that `up` has started whole")
    alive = live(target).nodes
    nodes = [one for one in alive if node in (None, one.name)]
    if not nodes:
        names = ", ".join(one.name for one in alive)
        raise BadInput(f"--node is {node!r}, which is no live node of this cluster; use one of {names}")
    kind = "gpus" if any(one.gpus for one in nodes) else "npus"
    most = int(max(one.gpus if kind == "gpus" else one.devices for one in nodes))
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
    return replace(load.make(document, (), Path(), SHELL), settings=[terminal.ShellSetting(gpus).stored()])
