"""Checks that the declared GPUs and NPUs are present, usable and free."""

from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.nodes import Nodes


def indices(declared: int | list[int] | None, found: int) -> list[int]:
    """Returns the devices that a node gives the cluster."""
    return declared if isinstance(declared, list) else list(range(found if declared is None else declared))


def usable(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        if problem := nodes.gpus(name).refusal:
            yield Finding("gpus", name, "fail", *problem)


def left_out(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        yield from (Finding("gpus", name, "warn", *problem) for problem in nodes.gpus(name).warnings)


def declared(site: Nodes) -> Iterator[Finding]:
    for name in site.hosts:
        node, known, gpus = site.inventory.nodes[name], site.facts[name], site.gpus(name)
        if gpus.refusal or (gpus.warnings and not known["gpus"]):  # another check says why there are none
            continue
        for key, wanted, found, tool in (
            ("gpus", node.gpus, len(known["gpus"]), "nvidia-smi"),
            ("npus", node.npus, known["npus"], "npu-smi info"),
        ):
            if max(indices(wanted, found), default=-1) >= found:
                detail = f"{key} = {wanted} is declared, but {found} were found"
                fix = f"mend nodes.{name}.{key}, or see why `{tool}` misses some"
                yield Finding(key, name, "fail", detail, fix)
            elif found:
                used = gpus.cards if key == "gpus" else indices(wanted, found)
                yield Finding(key, name, "ok", f"{len(used)} of {found} are used")
        least = gpus.memory
        if least and node.gpu_memory and node.gpu_memory > 1.1 * least:  # "80GiB" cards report a little less
            detail = f"gpu_memory is {node.gpu_memory / 2**30:.0f} GiB, but a GPU has {least / 2**30:.0f} GiB"
            yield Finding("gpu memory", name, "fail", detail, f"mend nodes.{name}.gpu_memory")


def in_use(site: Nodes) -> Iterator[Finding]:
    for name in site.hosts:
        ours = {gpu["uuid"]: gpu["index"] for gpu in site.gpus(name).cards}
        others = [user for user in site.facts[name]["gpu_users"] if user["uuid"] in ours]
        if others:
            line = "GPU {index} is used by {user} (process {pid}, {memory})"
            detail = ", ".join(line.format_map(user | {"index": ours[user["uuid"]]}) for user in others)
            free = sorted(set(ours.values()) - {ours[user["uuid"]] for user in others})
            yield Finding("gpus in use", name, "warn", detail, f"wait, or set nodes.{name}.gpus = {free}")
        elif ours:
            yield Finding("gpus in use", name, "ok", "nobody else uses them")
