"""Computes the arguments and environment variables with which a node's Ray is started. It does no I/O."""

import json
from typing import Any

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.ray.ray_api import NODE_LABEL
from clusterctl.control.runtimes.gpu_choice import count
from clusterctl.control.runtimes.job_environment import variables
from clusterctl.node.records import NodeSpec, RuntimeSpec

DEFAULT_PORT = 6379
_HEAD_ARGUMENTS = ["--head", "--include-dashboard=true", "--dashboard-host=127.0.0.1", "--no-monitor"]


def arguments(inventory: Inventory, name: str, ip: str) -> list[str]:
    """Returns the arguments of `ray start`, except those that depend on the head's ports."""
    node = inventory.nodes[name]
    resources: dict[str, float | None] = dict(node.resources)
    if node.npus:
        resources["NPU"] = count(node.npus)

    labels = node.labels | {NODE_LABEL: name}
    options = {
        "node-ip-address": ip,
        "num-cpus": node.cpus,
        "num-gpus": count(node.gpus),
        "object-store-memory": node.object_store_memory,
        "resources": json.dumps(resources) if resources else None,
        "labels": ",".join(f"{key}={value}" for key, value in labels.items()),
        "min-worker-port": 0,  # the kernel picks them, so two clusters on a host cannot collide
        "max-worker-port": 0,
    }
    return [f"--{option}={value}" for option, value in options.items() if value is not None]


def node_spec(
    inventory: Inventory, name: str, ip: str, interface: str, runtime: RuntimeSpec, head_ip: str
) -> NodeSpec:
    """Returns the settings with which a node's Ray is started.

    The ports are left out, since the head may choose them.
    """
    head = name == inventory.head
    ray_arguments = arguments(inventory, name, ip)
    if head:
        ray_arguments = _HEAD_ARGUMENTS + ray_arguments
    env = variables(inventory, name, ip, interface) | runtime["env"]

    return {
        "cluster": inventory.cluster.name,
        "node": name,
        "head": head,
        "ip": ip,
        "head_ip": head_ip,
        "runs": inventory.runs_dir if head else None,
        "arguments": ray_arguments,
        "runtime": runtime | {"env": env},
    }


def differences(running: NodeSpec, wanted: NodeSpec) -> list[str]:
    """Returns the names of the settings in which a running node differs from what the inventory asks for.

    The values are left out, since an environment variable may hold a secret.
    """
    old = _flat_settings(running)
    new = _flat_settings(wanted)
    if wanted.get("port"):
        old["port"] = running["port"]
        new["port"] = wanted["port"]
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def _flat_settings(spec: NodeSpec) -> dict[str, Any]:
    """Returns a node's Ray options, runtime and variables in one dict, under the names shown to the user."""
    options = {}
    for argument in spec["arguments"]:
        option, _, text = argument.removeprefix("--").partition("=")
        options[option] = text

    runtime = {key: value for key, value in spec["runtime"].items() if key != "env"}
    others = {"the head's IP": spec["head_ip"], "runs folder": spec["runs"]}
    return {**options, **runtime, **spec["runtime"]["env"], **others}
