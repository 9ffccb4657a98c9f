"""Calls functions of clusterctl.node on Ray's nodes, from a process that is no part of the job."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from clusterctl import node
from clusterctl.runfolder.spec import NODE_LABEL
from clusterctl.runner.mirror import pinned

R = TypeVar("R")


def connect() -> None:
    """The tasks run without the job's package and variables, which Ray may have dropped."""
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray.cloudpickle.register_pickle_by_value(node)
    ray.init("auto", log_to_driver=False, logging_level="error")


def name_of(found: dict[str, Any]) -> str:
    """The inventory's name for one of `ray.nodes()`. A node that was started by hand has only its address."""
    return found["Labels"].get(NODE_LABEL, found["NodeManagerAddress"])


def others() -> dict[str, str]:
    """Returns the name of each live node but this one, by Ray's ID."""
    here = ray.get_runtime_context().get_node_id()
    return {one["NodeID"]: name_of(one) for one in ray.nodes() if one["Alive"] and one["NodeID"] != here}


def lost() -> str:
    """Returns the names of the nodes that Ray has lost, and that have not come back."""
    known = ray.nodes()
    return " and ".join(sorted({*map(name_of, known)} - {name_of(one) for one in known if one["Alive"]}))


def start(node_id: str, function: Callable[..., R], *args: Any) -> "ray.ObjectRef[R]":
    return ray.remote(function).options(**pinned(node_id), max_retries=0).remote(*args)


def cause(error: Exception) -> str:
    """Ray's own text for a lost node names it by its ID and its address."""
    lost = ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError
    if isinstance(error, (*lost, ray.exceptions.GetTimeoutError)):
        return "it was lost" if isinstance(error, lost) else "it did not answer in time"
    return str(getattr(error, "cause", error)).strip().rpartition("\n")[2]
