"""Renders a plan for the terminal and for --json."""

import itertools
import math
import shlex
import string
from typing import Any

from clusterctl.common.config.memory_choices import GIB
from clusterctl.control import console
from clusterctl.control.engines.base import Capacity, Claim
from clusterctl.control.engines.external import device
from clusterctl.control.engines.memory import estimate
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import GpuMemory, Workload
from clusterctl.control.plan.fit import Plan, amounts, size
from clusterctl.control.plan.traffic import Traffic

PHASES = ("load", "generate", "score", "train", "sync")
MAX_DRAWN = 16  # GPUs of one node


def show(plan: Plan) -> None:
    """Prints the whole plan except its verdict."""
    for note in plan.notes:
        console.say(f"  {note}", "dim")
    if plan.demand.claims:
        _heading(
            "Placement", "on the live cluster" if plan.capacity.installed else "on the inventory's nodes"
        )
        layout(plan)
    if plan.demand.batches and plan.demand.batches.divide:
        _heading("Batches")
        console.say("\n".join(plan.demand.batches.sums()))
    if plan.shape and plan.demand.workload:
        _heading("Memory", f"an estimate, for {plan.shape.parameters / 1e9:.2f}B parameters")
        _memory(plan, plan.shape, plan.demand.workload)
    if plan.traffic and plan.traffic.bytes:
        _network(plan, plan.traffic)
    _heading("Command")
    console.say(_command_text(plan.demand.command) + "\n")


def _command_text(command: list[str]) -> str:
    """Formats a command for a shell, with each option on a line of its own."""
    lines: list[list[str]] = []
    for word in command:
        if not lines or word.startswith("--") or "=" in word:
            lines.append([])
        lines[-1].append(word)
    return " \\\n  ".join(shlex.join(line) for line in lines)


def layout(plan: Plan) -> None:
    """Prints a table of the job's roles, and a table of the GPUs and CPUs that they take on each node."""
    claims = plan.demand.claims
    nodes = plan.capacity.nodes
    rows: list[list[Any]] = [
        [letter, claim.name, f"{claim.count} x ({amounts(claim.bundle)})", claim.strategy]
        for letter, claim in zip(string.ascii_uppercase, claims, strict=False)
    ]
    console.table(["", "ROLES", "BUNDLES", "STRATEGY"], rows)

    homes = plan.outcome.homes or [(0,) * len(claims)] * len(nodes)
    drawn = [(node.name, _node(node, claims, counts)) for node, counts in zip(nodes, homes, strict=True)]
    rows = []
    for cells, alike in itertools.groupby(drawn, lambda row: row[1]):
        names = [name for name, _ in alike]
        label = ", ".join(names) if len(names) < 4 else f"{names[0]} ... {names[-1]} ({len(names)})"
        rows.append([label, *cells])
    console.table(["NODE", f"{device(nodes)}S", "CPUS", "ALSO"], rows)

    sums = []
    for name in ("GPU", "NPU", "CPU"):
        needed = plan.demand.total(name)
        if needed:
            offered = sum(node.offer.get(name, 0) for node in nodes)
            sums.append(f"{needed:g} of {offered:g} {name}s")
    console.say(f"In all: {', '.join(sums) or 'nothing'}")


def verdict(plan: Plan) -> str:
    """Returns the last line of a plan that has no problems, such as "It fits"."""
    if not plan.demand.known:
        fix = "; give it [needs]" if plan.launch else ""
        return f"No verdict: what it needs is not known{fix}"

    result = "It may fit" if plan.outcome.blocked else "It fits"
    if plan.busy:
        result += ", but the cluster is busy now: it would wait"
    return result


def refusal(plan: Plan) -> str:
    """Returns the error text for a plan that does not fit: its problems, then settings that would help."""
    lines = list(plan.problems)
    if plan.change:
        doubt = plan.doubt
        if not doubt and not plan.demand.known:
            doubt = "its needs are not all known"
        prospect = f"may fit, though {doubt}" if doubt else "fits"
        lines.append(f"This {prospect}: {plan.advice}")
    return "\n".join(lines)


def _claim_fields(claim: Claim) -> dict[str, Any]:
    """Returns a claim's fields for `plan --json`, where `locations` has the released name `sites`."""
    fields = dict(vars(claim))
    fields["sites"] = fields.pop("locations")
    return fields


def document(plan: Plan) -> dict[str, Any]:
    """Returns the plan as the JSON object that `plan --json` prints."""
    claims = plan.demand.claims
    homes = list(zip(plan.capacity.nodes, plan.outcome.homes, strict=False))
    groups = []
    for index, claim in enumerate(claims):
        nodes = {node.name: counts[index] for node, counts in homes if counts[index]}
        groups.append(_claim_fields(claim) | {"nodes": nodes, "memory": _usage(plan.usage.get(index))})

    less_traffic = None
    if plan.lighter:
        less_traffic = _traffic_json(plan.lighter.traffic) | {"advice": plan.lighter.advice}
    judged = plan.demand.known or not plan.fits
    return {
        "fits": plan.fits if judged else None,
        "placed": plan.outcome.verdict if judged else "unknown",
        "busy": plan.busy,
        **{f"{name.lower()}s_needed": _plain(plan.demand.total(name)) for name in ("GPU", "NPU", "CPU")},
        "problems": plan.problems,
        "warnings": plan.warnings,
        "notes": plan.notes,
        "change": plan.change,
        "advice": plan.advice,
        "groups": groups,
        "disk": {"needed": plan.disk_needed, "free": plan.disk_free},
        "network": _traffic_json(plan.traffic),
        "less_traffic": less_traffic,
        "command": plan.demand.command,
    }


def _usage(use: GpuMemory | None) -> dict[str, Any] | None:
    """Returns a role's GPU memory estimate as JSON."""
    if not use:
        return None
    return vars(use) | {"choice": use.choice and use.choice.settings}


def _traffic_json(traffic: Traffic | None) -> dict[str, Any]:
    """Returns the bytes and seconds of a step's network traffic as JSON. Both are null if it is unknown."""
    return {"bytes": traffic and traffic.bytes, "seconds": traffic and round(traffic.seconds, 6)}


def _network(plan: Plan, traffic: Traffic) -> None:
    """Prints the table of what one training step sends between nodes."""

    def amount(count: float) -> str:
        return size(count) if count >= GIB else f"{count / (1 << 20):.1f} MiB"

    _heading("Network", "an estimate, for one step")
    flows = traffic.flows.items()
    rows: list[list[Any]] = [
        [name, amount(flow.total), f"{traffic.seconds_of(flow):.1f}"] for name, flow in flows
    ]
    console.table(["BETWEEN NODES", "BYTES", "SECONDS"], rows)
    console.say(f"In all: {amount(traffic.bytes)} and {traffic.seconds:.1f} s at {traffic.link}")
    if plan.lighter and plan.lighter.traffic:
        less = plan.lighter.traffic
        console.say(f"This sends {amount(less.bytes)} in {less.seconds:.1f} s: {plan.lighter.advice}")


def _plain(number: float) -> float:
    """Turns a whole float into an int, so that JSON shows 8 and not 8.0."""
    return int(number) if number == int(number) else number


def _heading(title: str, remark: str = "") -> None:
    console.say(f"\n{title}" + (f" ({remark})" if remark else ""), "bold")


def _node(node: Capacity, claims: list[Claim], counts: tuple[int, ...]) -> tuple[str, str, str]:
    """Returns a node's cells in the layout table: its GPUs, its CPUs in use, and its roles without a GPU."""
    gpu_letters = ""
    cpus: float = 0
    without_gpus = []
    for letter, claim, count in zip(string.ascii_uppercase, claims, counts, strict=False):
        if not count:
            continue
        gpu_letters += letter * math.ceil(claim.devices * count)
        cpus += claim.bundle.get("CPU", 0) * count
        if not claim.devices:
            without_gpus.append(f"{count} x {letter}")

    cells = "".join(f"[{letter}]" for letter in gpu_letters.ljust(node.devices)[:MAX_DRAWN])
    if node.devices > MAX_DRAWN:
        cells += "..."
    return cells, f"{cpus:g} of {node.cpus:g}", ", ".join(without_gpus)


def _memory(plan: Plan, shape: Shape, work: Workload) -> None:
    """Prints the estimates of GPU memory in each phase of a step, of host memory, and of disk space."""
    rows: list[list[Any]] = []
    for index, use in plan.usage.items():
        peaks = [size(use.phases[phase]) if phase in use.phases else "" for phase in PHASES]
        rows.append([string.ascii_uppercase[index], size(use.floor), *peaks])
    if rows:
        kind = device(plan.capacity.nodes)
        console.table([f"EACH {kind}", "WEIGHTS+OPTIMIZER", *map(str.upper, PHASES)], rows)
        console.say(f"The {kind}s have {_gpu_sizes(plan.capacity.nodes)}")

    for index, use in plan.usage.items():
        if use.choice:
            line = f"{string.ascii_uppercase[index]} is counted with {use.choice}"
            if use.parked:
                line += f"; {size(use.parked)} of frozen weights wait in host memory while it samples"
            console.say(line)

    host = max(plan.host_bytes(), default=0)
    if host:
        console.say(f"Host memory: up to {size(host)} on one node")
    _disk(plan, shape, work)


def _gpu_sizes(nodes: list[Capacity]) -> str:
    """Lists the different memory sizes of the nodes' GPUs, for a message."""
    sizes = set()
    for node in nodes:
        sizes.add(node.gpu_memory)
        sizes.update(gpu.memory for gpu in node.known_gpus)
    known = sorted(filter(None, sizes))
    return " or ".join(map(size, known)) or "a size that is not known; give gpu_memory in the inventory"


def _disk(plan: Plan, shape: Shape, work: Workload) -> None:
    """Prints the disk space that the run's checkpoints and models will take."""
    each = estimate.checkpoint_bytes(shape, work)
    line = "Disk: "
    if work.checkpoints > estimate.MANY_CHECKPOINTS:
        line += f"{size(each)} for each checkpoint, none of which is deleted, and "
    elif work.checkpoints:
        line += f"{size(each * work.checkpoints)} for {work.checkpoints} x {size(each)} of checkpoints, and "
    line += f"{size(estimate.models_bytes(shape, work))} for models"
    if plan.disk_free is not None:
        line += f"; {size(plan.disk_free)} are free"
    console.say(line)
