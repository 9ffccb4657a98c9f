"""Finds whether a command lies on one node, and gives it the variables that keep its ports on loopback."""

from collections.abc import Mapping
from pathlib import Path

from clusterctl.common.runfolder import loopback, protocol
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.files import file_io


def placed_variables(nodes: list[str], are_ranks: bool, folder: Path) -> dict[str, str]:
    """For a command that Ray has placed on these nodes. A driver with workers may have those anywhere."""
    stored = file_io.read_json(folder / protocol.JOB)
    is_on_one_node = len(set(nodes)) == 1 if are_ranks else len(stored["bundles"]) <= 1
    return loopback.variables(stored["job"]["env"]) if is_on_one_node else {}


def head_variables(spec: RunSpec, given: Mapping[str, str]) -> dict[str, str]:
    """For a command that runs once, on the head, with the variables `given` that name its GPUs there.

    It lies on one node if the head has all its GPUs, or with none, if it needs at most one worker.
    Any other may form a group with Ray's actors on other nodes.
    """
    if spec["job"].get("engine") != "command":
        return {}
    gpus = sum(bundle.get("GPU", 0) for bundle in spec["bundles"])
    cards = [card for card in given.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    is_on_head = len(cards) >= gpus if gpus else len(spec["bundles"]) <= 1
    return loopback.variables(spec["job"]["env"]) if is_on_head else {}
