"""Checks that the declared GPUs and NPUs are present, usable, well and free."""

from collections.abc import Iterator

from clusterctl.control.cluster import gpu_status
from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runtimes.gpu_choice import driver_fix
from clusterctl.control.ssh.fleet import grouped
from clusterctl.node.gpus import gpu_health, nvidia_smi
from clusterctl.node.gpus.gpu_use import GpuUse

_CURES = {  # a reset cures the other faults
    gpu_health.LOST: driver_fix(nvidia_smi.UNRESPONSIVE),
    gpu_health.REBOOT: "reboot the node",
    gpu_health.PROHIBITED: "have root run `nvidia-smi --compute-mode=DEFAULT`",
    gpu_health.NO_FABRIC: "have root start nvidia-fabricmanager, in the driver's version",
    gpu_health.FAULTS["remapped_rows.failure"]: "have the card replaced: a reset does not cure this",
}


def indices(declared: int | list[int] | None, found: int) -> list[int]:
    """Returns the devices that a node gives the cluster."""
    return declared if isinstance(declared, list) else list(range(found if declared is None else declared))


def usable(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        problem = nodes.gpus(name).refusal
        if problem:
            yield Finding("gpus", name, "fail", *problem)


def left_out(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        yield from (Finding("gpus", name, "warn", *problem) for problem in nodes.gpus(name).warnings)


def unlike(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        if (
            len(models := grouped((card["name"], str(card["index"])) for card in nodes.gpus(name).selected))
            > 1
        ):
            cards = "; ".join(f"{','.join(indices)}: {model}" for model, indices in models.items())
            detail = (
                f"its GPUs are not alike ({cards}). The built-in trainer tells them apart; other jobs get any"
            )
            yield Finding(
                "gpu models", name, "warn", detail, f"for those, list like ones in nodes.{name}.gpus"
            )


def declared(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        node = nodes.inventory.nodes[name]
        known = nodes.facts[name]
        gpus = nodes.gpus(name)
        if gpus.refusal or known["gpu_facts"]["fault"] or (gpus.warnings and not known["gpus"]):
            continue  # another check says why some are missing
        for key, wanted, found, tool in (
            ("gpus", node.gpus, len(known["gpus"]), "nvidia-smi"),
            ("npus", node.npus, known["npus"], "npu-smi info"),
        ):
            if max(indices(wanted, found), default=-1) >= found:
                detail = f"{key} = {wanted} is declared, but {found} were found"
                fix = f"mend nodes.{name}.{key}, or see why `{tool}` misses some"
                yield Finding(key, name, "fail", detail, fix)
            elif found:
                used = gpus.selected if key == "gpus" else indices(wanted, found)
                yield Finding(key, name, "ok", f"{len(used)} of {found} are used")
        least = gpus.memory
        if least and node.gpu_memory and node.gpu_memory > 1.1 * least:  # "80GiB" cards report a little less
            detail = f"gpu_memory is {node.gpu_memory / 2**30:.0f} GiB, but a GPU has {least / 2**30:.0f} GiB"
            yield Finding("gpu memory", name, "fail", detail, f"mend nodes.{name}.gpu_memory")


def in_use(nodes: Nodes) -> Iterator[Finding]:
    """Asks the driver about each of the cluster's cards: whether it is well, and who has it."""
    chosen = {name: {card["index"] for card in nodes.gpus(name).selected} for name in nodes.hosts}
    asked = [name for name in chosen if chosen[name]]
    answers = nodes.each(lambda host: gpu_status.ask(nodes.inventory, host, None), asked)
    for name, use in answers.items():
        cards = [card for card in use["cards"] if card["index"] in chosen[name]]
        if use["fault"]:
            detail = f"its NVIDIA driver does not work: {use['fault']}"
            yield Finding("gpu health", name, "fail", detail, driver_fix(use["fault_kind"]))
        elif cards:
            yield from list(_health(name, cards)) or [
                Finding("gpu health", name, "ok", "no card has a fault")
            ]
            yield from list(_use(name, cards)) or [
                Finding("gpus in use", name, "ok", "nobody else uses them")
            ]


def _health(name: str, cards: list[GpuUse]) -> Iterator[Finding]:
    for card in cards:
        index = card["index"]
        fault = card["fault"]
        if fault:
            fix = (
                _CURES.get(fault) or f"have root run `nvidia-smi --gpu-reset -i {index}`, or reboot the node"
            )
            yield Finding(
                "gpu health", name, "fail", f"GPU {index} has failed ({fault}), so no job gets it", fix
            )
        elif card["warning"]:
            part = "cooling" if card["warning"] == gpu_health.HOT else "power supply"
            fix = f"have the node's {part} checked"
            detail = f"GPU {index} is {card['warning']}, which slows every job that has it"
            yield Finding("gpu health", name, "warn", detail, fix)


def _use(name: str, cards: list[GpuUse]) -> Iterator[Finding]:
    for holder, leased in grouped((card["holder"], str(card["index"])) for card in cards).items():
        if holder:
            detail = f"GPU {','.join(leased)} is leased to a job of {holder}"
            yield Finding(
                "gpus in use", name, "warn", detail, "none is needed: jobs take other cards, or wait"
            )
    taken = {card["index"]: card["users"] for card in cards if card["users"] and not card["holder"]}
    if taken:
        detail = ", ".join(
            f"GPU {index} is used by {_user(user)}" for index in taken for user in taken[index]
        )
        free = [card["index"] for card in cards if card["index"] not in taken]
        fix = f"jobs take other cards, or wait. To leave those out, set nodes.{name}.gpus = {free}"
        fix += f"; to share them, list the program in {gpu_health.IGNORE} under [env]"
        yield Finding("gpus in use", name, "warn", detail, fix)


def _user(user: gpu_health.GpuUser) -> str:
    facts = filter(None, [user["name"], f"process {user['pid']}" * bool(user["pid"]), user["memory"]])
    return f"{user['user']} ({', '.join(facts)})"
