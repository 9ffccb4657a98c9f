"""Checks that the declared GPUs and NPUs are present, usable, healthy and free."""

from collections.abc import Iterator

from clusterctl.control.cluster import gpu_status
from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runtimes.gpu_choice import driver_fix
from clusterctl.control.ssh.fleet import grouped
from clusterctl.node.gpus import gpu_health, nvidia_smi
from clusterctl.node.gpus.gpu_use import GpuUse

_FIXES = {  # the faults that a GPU reset does not fix
    gpu_health.LOST: driver_fix(nvidia_smi.UNRESPONSIVE),
    gpu_health.REBOOT: "reboot the node",
    gpu_health.PROHIBITED: "have root run `nvidia-smi --compute-mode=DEFAULT`",
    gpu_health.NO_FABRIC: "have root start nvidia-fabricmanager, in the driver's version",
    gpu_health.FAULTS["remapped_rows.failure"]: "have the GPU replaced: a reset does not fix this",
}


def indices(declared: int | list[int] | None, found: int) -> list[int]:
    """Returns the indices of the devices that a node gives to the cluster.

    `declared` is the inventory's count or list, and None means all `found` devices.
    """
    if isinstance(declared, list):
        return declared
    count = found if declared is None else declared
    return list(range(count))


def usable(nodes: Nodes) -> Iterator[Finding]:
    """Fails each node whose GPUs have a problem that prevents starting Ray with them."""
    for name in nodes.hosts:
        problem = nodes.gpus(name).refusal
        if problem:
            yield Finding("gpus", name, "fail", *problem)


def left_out(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each problem that keeps some of a node's GPUs out of the cluster."""
    for name in nodes.hosts:
        for problem in nodes.gpus(name).warnings:
            yield Finding("gpus", name, "warn", *problem)


def unlike(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node that has GPUs of more than one model."""
    for name in nodes.hosts:
        models = grouped((gpu["name"], str(gpu["index"])) for gpu in nodes.gpus(name).selected)
        if len(models) > 1:
            listing = "; ".join(f"{','.join(indices)}: {model}" for model, indices in models.items())
            detail = (
                f"its GPUs are not alike ({listing}). The built-in trainer tells them apart, "
                "but other jobs may get any model"
            )
            fix = f"for such jobs, list only GPUs of one model in nodes.{name}.gpus"
            yield Finding("gpu models", name, "warn", detail, fix)


def declared(nodes: Nodes) -> Iterator[Finding]:
    """Checks that each node has the GPUs, NPUs and GPU memory that the inventory declares."""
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
                fix = f"correct nodes.{name}.{key}, or see why `{tool}` misses some"
                yield Finding(key, name, "fail", detail, fix)
            elif found:
                used = gpus.selected if key == "gpus" else indices(wanted, found)
                yield Finding(key, name, "ok", f"{len(used)} of {found} are used")

        # A margin is allowed, since a GPU sold as 80 GiB reports a little less.
        least = gpus.memory
        if least and node.gpu_memory and node.gpu_memory > 1.1 * least:
            detail = f"gpu_memory is {node.gpu_memory / 2**30:.0f} GiB, but a GPU has {least / 2**30:.0f} GiB"
            yield Finding("gpu memory", name, "fail", detail, f"correct nodes.{name}.gpu_memory")


def in_use(nodes: Nodes) -> Iterator[Finding]:
    """Asks the NVIDIA driver whether each of the cluster's GPUs is healthy, and who is using it."""
    chosen = {}
    for name in nodes.hosts:
        chosen[name] = {gpu["index"] for gpu in nodes.gpus(name).selected}
    with_gpus = [name for name in chosen if chosen[name]]
    answers = nodes.each(lambda host: gpu_status.ask(nodes.inventory, host, None), with_gpus)

    for name, use in answers.items():
        gpus = [gpu for gpu in use["cards"] if gpu["index"] in chosen[name]]
        if use["fault"]:
            detail = f"its NVIDIA driver does not work: {use['fault']}"
            yield Finding("gpu health", name, "fail", detail, driver_fix(use["fault_kind"]))
        elif gpus:
            faults = list(_health(name, gpus))
            yield from faults or [Finding("gpu health", name, "ok", "no GPU has a fault")]

            users = list(_use(name, gpus))
            yield from users or [Finding("gpus in use", name, "ok", "nobody else uses them")]


def _health(name: str, gpus: list[GpuUse]) -> Iterator[Finding]:
    """Yields a finding for each of a node's GPUs that has failed, or that heat or power is slowing down."""
    for gpu in gpus:
        index = gpu["index"]
        fault = gpu["fault"]
        if fault:
            detail = f"GPU {index} has failed ({fault}), so no job gets it"
            reset = f"have root run `nvidia-smi --gpu-reset -i {index}`, or reboot the node"
            yield Finding("gpu health", name, "fail", detail, _FIXES.get(fault, reset))
        elif gpu["warning"]:
            part = "cooling" if gpu["warning"] == gpu_health.HOT else "power supply"
            detail = f"GPU {index} is {gpu['warning']}, which slows every job that has it"
            yield Finding("gpu health", name, "warn", detail, f"have the node's {part} checked")


def _use(name: str, gpus: list[GpuUse]) -> Iterator[Finding]:
    """Yields warnings for a node's GPUs that are leased to a job, or used by a program outside clusterctl."""
    by_holder = grouped((gpu["holder"], str(gpu["index"])) for gpu in gpus)
    for holder, leased in by_holder.items():
        if holder:
            detail = f"GPU {','.join(leased)} is leased to a job of {holder}"
            fix = "no fix is needed: jobs take other GPUs, or wait"
            yield Finding("gpus in use", name, "warn", detail, fix)

    taken = {gpu["index"]: gpu["users"] for gpu in gpus if gpu["users"] and not gpu["holder"]}
    if taken:
        uses = []
        for index, users in taken.items():
            uses += [f"GPU {index} is used by {_user(user)}" for user in users]
        free = [gpu["index"] for gpu in gpus if gpu["index"] not in taken]
        fix = (
            f"jobs take other GPUs, or wait. To leave the busy GPUs out, set nodes.{name}.gpus = {free}; "
            f"to share them, list the program in {gpu_health.IGNORE} under [env]"
        )
        yield Finding("gpus in use", name, "warn", ", ".join(uses), fix)


def _user(user: gpu_health.GpuUser) -> str:
    """Describes a process that uses a GPU by its user, program, process ID and GPU memory, where known."""
    process = f"process {user['pid']}" if user["pid"] else ""
    facts = [fact for fact in (user["name"], process, user["memory"]) if fact]
    return f"{user['user']} ({', '.join(facts)})"
