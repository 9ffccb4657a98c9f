"""Renders a plan for the terminal and for --json."""

import itertools
import math
import shlex
import string
from typing import Any

from clusterctl.control import console
from clusterctl.control.engines import memory
from clusterctl.control.engines.base import Capacity, Claim
from clusterctl.control.engines.external import device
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
    lines = itertools.accumulate(word.startswith("--") or "=" in word for word in plan.demand.command)
    options = itertools.groupby(zip(lines, plan.demand.command, strict=True), lambda pair: pair[0])
    console.say(" \\\n  ".join(shlex.join(word for _, word in option) for _, option in options) + "\n")


def layout(plan: Plan) -> None:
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
    sums = (
        f"{plan.demand.total(name):g} of {sum(node.offer.get(name, 0) for node in nodes):g} {name}s"
        for name in ("GPU", "NPU", "CPU")
        if plan.demand.total(name)
    )
    console.say(f"In all: {', '.join(sums) or 'nothing'}")


def verdict(plan: Plan) -> str:
    """The last line of a plan that has no problems."""
    if not plan.demand.known:
        return "No verdict: what it needs is not known" + "; give it [needs]" * bool(plan.launch)
    result = "It may fit" if plan.outcome.blocked else "It fits"
    return result + ", but the cluster is busy now: it would wait" * plan.busy


def refusal(plan: Plan) -> str:
    doubt = plan.doubt or "its needs are not all known" * (not plan.demand.known)
    offer = f"This {'may fit, though ' + doubt if doubt else 'fits'}: {plan.advice}"
    return "\n".join([*plan.problems, *([offer] if plan.change else [])])


def document(plan: Plan) -> dict[str, Any]:
    claims = plan.demand.claims
    homes = list(zip(plan.capacity.nodes, plan.outcome.homes, strict=False))
    groups = [
        vars(claim)
        | {"nodes": {node.name: counts[index] for node, counts in homes if counts[index]}}
        | {"memory": _usage(plan.usage.get(index))}
        for index, claim in enumerate(claims)
    ]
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
        "network": _wire(plan.traffic),
        "less_traffic": plan.lighter and _wire(plan.lighter.traffic) | {"advice": plan.lighter.advice},
        "command": plan.demand.command,
    }


def _usage(use: memory.GpuMemory | None) -> dict[str, Any] | None:
    return vars(use) | {"choice": use.choice and use.choice.settings} if use else None


def _wire(traffic: Traffic | None) -> dict[str, Any]:
    return {"bytes": traffic and traffic.bytes, "seconds": traffic and round(traffic.seconds, 6)}


def _network(plan: Plan, traffic: Traffic) -> None:
    def amount(count: float) -> str:
        return size(count) if count >= memory.GIB else f"{count / (1 << 20):.1f} MiB"

    _heading("Network", "an estimate, for one step")
    flows = traffic.flows.items()
    rows: list[list[Any]] = [
        [name, amount(flow.total), f"{traffic.seconds_of(flow):.1f}"] for name, flow in flows
    ]
    console.table(["BETWEEN NODES", "BYTES", "SECONDS"], rows)
    console.say(f"In all: {amount(traffic.bytes)} and {traffic.seconds:.1f} s at {traffic.link}")
    if plan.lighter and (less := plan.lighter.traffic):
        console.say(f"This sends {amount(less.bytes)} in {less.seconds:.1f} s: {plan.lighter.advice}")


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def _heading(title: str, remark: str = "") -> None:
    console.say(f"\n{title}" + (f" ({remark})" if remark else ""), "bold")


def _node(node: Capacity, claims: list[Claim], counts: tuple[int, ...]) -> tuple[str, str, str]:
    here = [(letter, c, n) for letter, c, n in zip(string.ascii_uppercase, claims, counts, strict=False) if n]
    gpus = "".join(letter * math.ceil(claim.devices * count) for letter, claim, count in here)
    cells = "".join(f"[{letter}]" for letter in gpus.ljust(node.devices)[:MAX_DRAWN])
    cpus = sum(claim.bundle.get("CPU", 0) * count for _, claim, count in here)
    also = ", ".join(f"{count} x {letter}" for letter, claim, count in here if not claim.devices)
    return cells + "..." * (node.devices > MAX_DRAWN), f"{cpus:g} of {node.cpus:g}", also


def _memory(plan: Plan, shape: memory.Shape, work: memory.Workload) -> None:
    rows: list[list[Any]] = [
        [string.ascii_uppercase[index], size(use.floor)]
        + [size(use.phases[phase]) if phase in use.phases else "" for phase in PHASES]
        for index, use in plan.usage.items()
    ]
    if rows:
        kind = device(plan.capacity.nodes)
        console.table([f"EACH {kind}", "WEIGHTS+OPTIMIZER", *map(str.upper, PHASES)], rows)
        each = [
            one for node in plan.capacity.nodes for one in (node.gpu_memory, *(c.memory for c in node.cards))
        ]
        sizes = sorted({one for one in each if one})
        has = " or ".join(map(size, sizes)) or "a size that is not known; give gpu_memory in the inventory"
        console.say(f"The {kind}s have {has}")
    for index, use in plan.usage.items():
        parked = f"; {size(use.parked)} of frozen weights wait in host memory while it samples"
        if use.choice:
            console.say(
                f"{string.ascii_uppercase[index]} is counted with {use.choice}{parked * bool(use.parked)}"
            )
    host = max(plan.host_bytes(), default=0)
    if host:
        console.say(f"Host memory: up to {size(host)} on one node")
    one = memory.checkpoint_bytes(shape, work)
    kept = f"{size(one * work.checkpoints)} for {work.checkpoints} x {size(one)} of checkpoints, and "
    if work.checkpoints > memory.MANY_CHECKPOINTS:
        kept = f"{size(one)} for each checkpoint, none of which is deleted, and "
    models = f"{size(memory.models_bytes(shape, work))} for models"
    free = "" if plan.disk_free is None else f"; {size(plan.disk_free)} are free"
    console.say(f"Disk: {kept * bool(work.checkpoints)}{models}{free}")
