"""Decides whether a command runs on one node only, and if so keeps its ports on loopback."""

from collections.abc import Mapping
from pathlib import Path

from clusterctl.common.runfolder import loopback, protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.files import file_io


def placed_variables(nodes: list[str], are_ranks: bool, folder: Path) -> dict[str, str]:
    """Returns the loopback variables for a command that Ray has placed on `nodes`, or {} if it spans nodes.

    A driver that has workers counts as spanning nodes, since Ray may put its workers anywhere.
    """
    stored = file_io.read_json(folder / protocol.JOB)
    is_on_one_node = len(set(nodes)) == 1 if are_ranks else len(stored["bundles"]) <= 1
    return loopback.variables(stored["job"]["env"]) if is_on_one_node else {}


def head_variables(spec: RunSpec, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the loopback variables for a command that runs once on the head, or {} if it may span nodes.

    `given` holds the variables that name the command's GPUs on the head. The command stays on one node if the
    head has all of its GPUs, or if it needs no GPU and at most one worker. Any other command may form a
    process group with Ray actors on other nodes.
    """
    if spec["job"].get("engine") != "command":
        return {}
    gpus = sum(bundle.get("GPU", 0) for bundle in spec["bundles"])
    visible = [gpu for gpu in given.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    is_on_head = len(visible) >= gpus if gpus else len(spec["bundles"]) <= 1
    return loopback.variables(spec["job"]["env"]) if is_on_head else {}
