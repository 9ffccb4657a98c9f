"""Formats what `init` found on the nodes as the commented TOML tables of an inventory."""

from typing import Any

import tomlkit

from clusterctl.control import console
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runtimes import gpu_choice
from clusterctl.node.records import DetectedGpu

# What an existing environment must hold for the built-in trainer.
NEEDED = ("python", "ray", "aiohttp", "torch", "deepspeed", "transformers")


def table(title: str, settings: dict[str, Any], comment: str = "") -> str:
    """Returns one TOML table, with the comment on the line of its title."""
    heading = f"[{title}]"
    if comment:
        heading += f"  # {comment}"
    return f"{heading}\n{tomlkit.dumps(settings)}"


def describe_node(nodes: Nodes, name: str, login: dict[str, Any], slots: int | None) -> str:
    """Prints a node's hardware, and returns its table. `slots` limits the number of its accelerators."""
    node_facts = nodes.facts[name]
    hardware = f"{node_facts['cpus']} CPUs, {node_facts['memory'] / 2**30:.0f} GiB"

    interface = nodes.interface(name)
    assert interface
    link = interface["name"]
    if interface["speed"]:
        link += f", {interface['speed'] / 1000:g} Gbit/s"

    choice = nodes.gpus(name)
    for problem in choice.warnings:
        console.warn(f"{name}: {problem}")
    if slots and slots < len(choice.selected):
        choice = gpu_choice.keep_largest(choice, slots)

    settings = login | {"ip": tomlkit.item(nodes.ips[name]).comment(link)}
    if choice.selected:
        settings |= _gpu_settings(choice, with_models=_has_several_gpu_models(nodes))
    elif choice.gpus == 0:
        settings["gpus"] = tomlkit.item(0).comment(choice.warnings[0].cause)
    elif node_facts["npus"]:
        settings["npus"] = min(node_facts["npus"], slots or node_facts["npus"])

    gpu_count = console.count(len(choice.selected), "GPU")
    console.say(f"{name}: {nodes.ips[name]} on {link}; {hardware}, {gpu_count}")
    return table(f"nodes.{tomlkit.key(name).as_string()}", settings, hardware)


def _has_several_gpu_models(nodes: Nodes) -> bool:
    models: set[str] = set()
    for name in nodes.hosts:
        models.update(gpu["name"] for gpu in nodes.gpus(name).selected)
    return len(models) > 1


def _gpu_settings(choice: gpu_choice.GpuChoice, with_models: bool) -> dict[str, Any]:
    """Returns a node's keys `gpus`, `gpu_memory` and, if asked for, `gpu_models`."""
    models = ", ".join(dict.fromkeys(gpu["name"] for gpu in choice.selected))
    settings: dict[str, Any] = {"gpus": tomlkit.item(choice.gpus or len(choice.selected)).comment(models)}
    if choice.memory:
        settings["gpu_memory"] = _gibibytes(choice.memory)
    if with_models:
        settings["gpu_models"] = _gpu_models(choice.selected)
    return settings


def _gpu_models(gpus: list[DetectedGpu]) -> tomlkit.items.Array:
    """Returns the value of `gpu_models`, with one entry for each model.

    If all of the node's GPUs are of one model, its entry has no count, so `gpus` can be changed alone.
    """
    names = [gpu["name"] for gpu in gpus]
    one_of_each = {gpu["name"]: gpu for gpu in gpus}

    entries = tomlkit.array()
    for name, gpu in one_of_each.items():
        entry: dict[str, Any] = {"name": name, "capability": gpu["capability"]}
        if len(one_of_each) > 1:
            entry["count"] = names.count(name)
            if gpu["memory"]:
                entry["memory"] = _gibibytes(gpu["memory"])
        entries.append({key: value for key, value in entry.items() if value})
    return entries.multiline(len(entries) > 1)


def _gibibytes(size: int) -> str:
    return f"{round(size / 2**30)}GiB"


def runtime_table(pythons: dict[str, dict[str, Any]]) -> str:
    """Returns [runtime]: a complete environment that is the same on every node, or else a preset.

    `pythons` holds, for each node, the package versions of each interpreter that was found there.
    """
    first = next(iter(pythons.values()))
    for python, versions in first.items():
        everywhere = all(found.get(python) == versions for found in pythons.values())
        if everywhere and all(key in versions for key in NEEDED):
            held = ", ".join(f"{key} {versions[key]}" for key in NEEDED if key != "aiohttp")
            return table("runtime", {"python": python}, f"found on every node, with {held}")

    seen: set[str] = set()
    for found in pythons.values():
        seen.update(f"{path!r} ({versions['python']})" for path, versions in found.items())

    text = table("runtime", {"preset": "builtin"}, "`up` builds it on every node, with no root")
    text += '# Or name an environment that has Ray: python = "/path/bin/python". Pythons found:\n'
    return text + "".join(f"#   {python}\n" for python in sorted(seen))
