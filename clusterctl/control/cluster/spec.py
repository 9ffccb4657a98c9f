"""Computes the arguments and variables with which a node's Ray is started. No I/O."""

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
    resources = dict(node.resources) | ({"NPU": count(node.npus)} if node.npus else {})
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
    """Returns the node's spec without the ports, which the head may choose."""
    head = name == inventory.head
    return {
        "cluster": inventory.cluster.name,
        "node": name,
        "head": head,
        "ip": ip,
        "head_ip": head_ip,
        "runs": inventory.runs_dir if head else None,
        "arguments": (_HEAD_ARGUMENTS if head else []) + arguments(inventory, name, ip),
        "runtime": runtime | {"env": variables(inventory, name, ip, interface) | runtime["env"]},
    }


def differences(running: NodeSpec, wanted: NodeSpec) -> list[str]:
    """Returns the names of the changed settings, but no values, since a variable may hold a secret."""

    def flat(spec: NodeSpec) -> dict[str, Any]:
        options = dict(argument.removeprefix("--").partition("=")[::2] for argument in spec["arguments"])
        runtime = {key: value for key, value in spec["runtime"].items() if key != "env"}
        others = {"the head's IP": spec["head_ip"], "runs folder": spec["runs"]}
        return {**options, **runtime, **spec["runtime"]["env"], **others}

    old = flat(running)
    new = flat(wanted)
    if wanted.get("port"):
        old["port"], new["port"] = running["port"], wanted["port"]
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
