"""Are the declared GPUs and NPUs there, and free?"""

from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site


def indices(declared: int | list[int] | None, found: int) -> list[int]:
    """The devices that a node gives the cluster."""
    return declared if isinstance(declared, list) else list(range(found if declared is None else declared))


def declared(site: Site) -> Iterator[Finding]:
    for name in site.hosts:
        node, known = site.inventory.nodes[name], site.facts[name]
        for key, wanted, found, tool in (
            ("gpus", node.gpus, len(known["gpus"]), "nvidia-smi"),
            ("npus", node.npus, known["npus"], "npu-smi info"),
        ):
            if max(indices(wanted, found), default=-1) >= found:
                detail = f"{key} = {wanted} is declared, but {found} were found"
                yield Finding(
                    key, name, "fail", detail, f"mend nodes.{name}.{key}, or see why `{tool}` misses some"
                )
            elif found:
                yield Finding(key, name, "ok", f"{len(indices(wanted, found))} of {found} are used")
        least = min((gpu["memory"] for gpu in known["gpus"] if gpu["memory"]), default=None)
        if least and node.gpu_memory and node.gpu_memory > 1.1 * least:  # "80GiB" cards report a little less
            detail = f"gpu_memory is {node.gpu_memory / 2**30:.0f} GiB, but a GPU has {least / 2**30:.0f} GiB"
            yield Finding("gpu memory", name, "fail", detail, f"mend nodes.{name}.gpu_memory")


def in_use(site: Site) -> Iterator[Finding]:
    for name in site.hosts:
        known = site.facts[name]
        wanted = indices(site.inventory.nodes[name].gpus, len(known["gpus"]))
        ours = {gpu["uuid"]: gpu["index"] for gpu in known["gpus"] if gpu["index"] in wanted}
        others = [user for user in known["gpu_users"] if user["uuid"] in ours]
        if others:
            detail = ", ".join(
                f"GPU {ours[user['uuid']]} is used by {user['user']} (process {user['pid']}, "
                f"{user['memory']})"
                for user in others
            )
            free = sorted(set(ours.values()) - {ours[user["uuid"]] for user in others})
            yield Finding("gpus in use", name, "warn", detail, f"wait, or set nodes.{name}.gpus = {free}")
        elif ours:
            yield Finding("gpus in use", name, "ok", "nobody else uses them")
