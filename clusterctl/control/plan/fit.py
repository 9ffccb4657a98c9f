"""Checks a demand against a cluster's capacity, and searches for the smallest change that makes it fit."""

import itertools
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from clusterctl.control.console import count
from clusterctl.control.engines import memory, placement, sites
from clusterctl.control.engines.base import PINNED, STRICT_SPREAD, Capacity, Claim, Demand, Launch, Settings
from clusterctl.control.engines.memory import GIB, SAMPLER, GpuMemory, Shape
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.traffic import Traffic
from clusterctl.errors import BadInput

MAX_TRIES = 400


@dataclass
class Plan:
    demand: Demand
    capacity: ClusterCapacity
    outcome: placement.PlacementResult
    shape: Shape | None
    usage: dict[int, GpuMemory] = field(default_factory=dict)  # by the claim's index
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tight: bool = False  # by the estimate, memory runs out
    change: Settings = field(default_factory=dict)  # the settings that would make it fit
    doubt: str = ""  # why that change may still fail
    launch: Launch | None = None  # a script has none
    disk_free: int | None = None  # for the run's folder
    traffic: Traffic | None = None  # of a step of the built-in trainer
    lighter: "Plan | None" = None  # one whose `change` lowers that

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def busy(self) -> bool:
        """Whether the job fits the cluster, but not what is free now."""
        free = self.capacity.free
        claims = self.demand.claims
        return self.fits and free is not None and placement.place(claims, free).verdict == placement.NEVER

    @property
    def devices(self) -> float:
        return self.demand.total("GPU") + self.demand.total("NPU")

    @property
    def disk_needed(self) -> int | None:
        work = self.demand.workload
        return int(memory.disk_bytes(self.shape, work)) if self.shape and work else None

    @property
    def advice(self) -> str:
        options = [f"{key}={str(v).lower() if isinstance(v, bool) else v}" for key, v in self.change.items()]
        return shlex.join(word for option in options for word in ("--set", option))

    def offer(self, better: "Plan") -> None:
        self.change = better.change
        self.doubt = "memory runs out by the estimate" if better.tight else ""
        self.doubt = self.doubt or ("Ray may choose badly" if better.outcome.blocked else "")

    def host_bytes(self) -> list[float]:
        """The host memory that each node needs, in the layout that is drawn."""
        claims = self.demand.claims
        return [
            sum(use.host * claims[index].devices * counts[index] for index, use in self.usage.items())
            for counts in self.outcome.homes
        ]


def judge(
    demand: Demand,
    capacity: ClusterCapacity,
    shape: Shape | None,
    outcome: placement.PlacementResult | None = None,
) -> Plan:
    """`outcome` is that of these claims, if it is known already."""
    outcome = outcome or placement.place(demand.claims, capacity.nodes)
    plan = Plan(
        demand, capacity, outcome, shape, {}, [*demand.problems], [*capacity.warnings, *demand.warnings]
    )
    if demand.misfit or outcome.verdict == placement.NEVER:
        plan.problems.append(demand.misfit or _why_never(demand, capacity.nodes, outcome.blocked))
    elif outcome.blocked:
        plan.warnings.append(
            f"it could go either way: if Ray happens to choose badly, no room is left for the "
            f"{outcome.blocked.name}, and the job waits for ever"
        )
    plan.problems += demand.batches.problems() if demand.batches else []
    if shape and demand.workload:
        _check_memory(plan, shape, demand.workload)
    return plan


def smallest_change(attempt: Callable[[Settings], Plan], rounds: Iterable[Iterable[Settings]]) -> Plan | None:
    """The best plan of the first round that has a safe one; else the best that fits at all."""
    found = []
    tries = itertools.count()
    for candidates in rounds:
        for settings in itertools.takewhile(lambda _: next(tries) < MAX_TRIES, candidates):
            try:
                plan = attempt(settings)
            except BadInput:
                continue
            found += [plan] if plan.fits and plan.change else []
        if any(not plan.tight and not plan.outcome.blocked for plan in found):
            break
    found.sort(key=lambda plan: (plan.tight, bool(plan.outcome.blocked), len(plan.change), -plan.devices))
    return found[0] if found else None


def amounts(bundle: dict[str, float]) -> str:
    words = (
        count(n, name) if name in ("CPU", "GPU", "NPU") else f"{n:g} of the resource {name}"
        for name, n in bundle.items()
    )
    return " and ".join(words) or "nothing"


def size(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB"


def _why_never(demand: Demand, nodes: list[Capacity], blocked: Claim | None) -> str:
    if blocked and blocked.sites:
        return _why_not_there(blocked, nodes)
    for name in sorted({name for claim in demand.claims for name in claim.bundle}, key=lambda n: n == "CPU"):
        offered = sum(node.offer.get(name, 0) for node in nodes)
        if demand.total(name) > offered + 1e-6:
            parts = [f"{c.count * c.bundle[name]:g} {c.name}" for c in demand.claims if name in c.bundle]
            return (
                f"it needs {amounts({name: demand.total(name)})} ({', '.join(parts)}), but the cluster has "
                f"{offered:g}; ask for less, or add a node"
            )
    assert blocked
    where = "on different nodes" if blocked.strategy in (PINNED, STRICT_SPREAD) else "each on one node"
    labels = "".join(f" with the label {key} = {value}" for key, value in blocked.labels.items())
    kinds = dict.fromkeys(amounts({name: n.offer.get(name, 0) for name in blocked.bundle}) for n in nodes)
    beside = "" if placement.room(blocked, nodes) < blocked.count else " beside the other roles"
    return (
        f"the {blocked.name} needs {blocked.count} x ({amounts(blocked.bundle)}), {where}{labels}, and there "
        f"is no room for that{beside} (the nodes have {'; '.join(kinds)}); ask for less, or add a node"
    )


def _why_not_there(blocked: Claim, nodes: list[Capacity]) -> str:
    own = sites.within(blocked.sites, nodes)
    alike = ", each of like cards on one node" * (blocked.devices > 1)
    beside = " beside the other roles" * (placement.place([blocked], nodes).verdict != placement.NEVER)
    cpus = sum(node.cpus for node in own)
    has = sites.describe(own) + f", with {count(cpus, 'CPU')}" * bool(blocked.devices)
    return (
        f"the {blocked.name} needs {blocked.count} x ({amounts(blocked.bundle)}){alike}, and there is no "
        f"room for that{beside} where it may lie ({has}); ask for less, or name more in [placement.on]. The "
        f"cluster has {sites.describe(nodes)}"
    )


def _on_its_cards(claim: Claim, nodes: list[Capacity], work: memory.Workload) -> memory.Workload:
    """An engine on a card without bf16 samples in fp32."""
    cards = (card for node in nodes for card in node.gpu_cards)
    in_fp32 = claim.sites and claim.roles[0] == SAMPLER and any(card.lacks_bf16 for card in cards)
    return replace(work, weight_bytes=4) if in_fp32 else work


def _check_memory(plan: Plan, shape: Shape, work: memory.Workload) -> None:
    if shape.heads % work.ranks.get(SAMPLER, 1):
        plan.problems.append(
            f"the model's {shape.heads} attention heads do not divide by a tensor parallelism of "
            f"{work.ranks[SAMPLER]}; choose one that does"
        )
    strains = []
    of_job = work
    for index, claim in enumerate(plan.demand.claims):
        if not claim.devices or not work.ranks.keys() & claim.roles:
            continue
        nodes = [node for node in sites.within(claim.sites, plan.capacity.nodes) if node.devices]
        smallest = min((node.gpu_memory for node in nodes if node.gpu_memory), default=None)
        work = _on_its_cards(claim, nodes, of_job)
        use = plan.usage[index] = memory.usage(shape, work, claim.roles, smallest)
        phase = max(use.phases, key=use.phases.__getitem__)
        small = [node for node in nodes if node.gpu_memory and node.gpu_memory < use.floor]
        if small and sum(node.devices for node in nodes if node not in small) < claim.count * claim.devices:
            plan.problems.append(
                f"{claim.name}: weights and optimizer state alone take {size(use.floor)} on each GPU, but "
                f"{small[0].name}'s have {size(small[0].gpu_memory or 0)}; split them over more GPUs, "
                f"{plan.demand.thrift}, or take a smaller model"
            )
        elif smallest and use.phases[phase] > smallest:
            peak = f"{size(use.phases[phase])} on each GPU to {phase}"
            strains.append(f"{claim.name} may need {peak}, and the smallest has {size(smallest)}")
        if smallest and SAMPLER in claim.roles and SAMPLER in work.ranks and work.utilization:
            budget = work.utilization * smallest
            if memory.cache_room(budget, *memory.sampler_need(shape, work)) < 0:
                strains.append(f"vLLM's share of a GPU, {size(budget)}, cannot hold the model and a sequence")
    for node, need in zip(plan.capacity.nodes, plan.host_bytes(), strict=False):
        if node.memory and need > node.memory:
            strains.append(f"{node.name} may need {size(need)} of host memory, and has {size(node.memory)}")
            break
    plan.warnings += [f"by the estimate, {strain}" for strain in dict.fromkeys(strains)]
    plan.tight = bool(strains)
