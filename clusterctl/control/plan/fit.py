"""Checks whether a job's resource needs fit a cluster, and finds the smallest change that makes them fit."""

import itertools
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from clusterctl.common.config.memory_choices import GIB
from clusterctl.common.config.tasks import SAMPLER
from clusterctl.control.console import count
from clusterctl.control.engines import locations, placement
from clusterctl.control.engines.base import PINNED, STRICT_SPREAD, Capacity, Claim, Demand, Launch, Settings
from clusterctl.control.engines.memory import estimate
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import GpuMemory, Workload, cache_room, sampler_need
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.traffic import Traffic
from clusterctl.errors import BadInput

MAX_TRIES = 400


@dataclass
class Plan:
    """The result of planning a job: its layout on the nodes, its memory estimate, problems and advice."""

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
    launch: Launch | None = None  # None when a launch script is planned instead of a job
    disk_free: int | None = None  # the free bytes for the run's folder
    traffic: Traffic | None = None  # of a step of the built-in trainer
    lighter: "Plan | None" = None  # another plan, whose `change` would lower the traffic

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def busy(self) -> bool:
        """Whether the job fits the cluster, but would have to wait for resources that other jobs hold."""
        free = self.capacity.free
        claims = self.demand.claims
        return self.fits and free is not None and placement.place(claims, free).verdict == placement.NEVER

    @property
    def devices(self) -> float:
        """The number of GPUs and NPUs that the job needs."""
        return self.demand.total("GPU") + self.demand.total("NPU")

    @property
    def disk_needed(self) -> int | None:
        """The estimated bytes of the run's checkpoints and models, or None if they are not known."""
        work = self.demand.workload
        return int(estimate.disk_bytes(self.shape, work)) if self.shape and work else None

    @property
    def advice(self) -> str:
        """The suggested change of settings, as `--set` options that can be pasted into a shell."""
        words = []
        for key, value in self.change.items():
            text = str(value).lower() if isinstance(value, bool) else value
            words += ["--set", f"{key}={text}"]
        return shlex.join(words)

    def offer(self, better: "Plan") -> None:
        """Makes the settings of a better plan this plan's advice, and notes why they may still fail."""
        self.change = better.change
        if better.tight:
            self.doubt = "memory runs out by the estimate"
        elif better.outcome.blocked:
            self.doubt = "Ray may pick nodes that leave no room for a role"
        else:
            self.doubt = ""

    def host_bytes(self) -> list[float]:
        """Returns the bytes of host memory that the job needs on each node, in the planned layout."""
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
    """Places a job's resource demand on the nodes, checks batch sizes and memory, and returns the plan.

    Pass `outcome` to reuse a placement that was already computed for the same demand.
    """
    outcome = outcome or placement.place(demand.claims, capacity.nodes)
    plan = Plan(
        demand, capacity, outcome, shape, {}, [*demand.problems], [*capacity.warnings, *demand.warnings]
    )
    if demand.misfit or outcome.verdict == placement.NEVER:
        plan.problems.append(demand.misfit or _why_never(demand, capacity.nodes, outcome.blocked))
    elif outcome.blocked:
        plan.warnings.append(
            "whether the job starts depends on the nodes that Ray picks: some choices leave no room for "
            f"the {outcome.blocked.name}, and the job then waits for ever"
        )

    if demand.batches:
        plan.problems += demand.batches.problems()
    if shape and demand.workload:
        _check_memory(plan, shape, demand.workload)
    return plan


def smallest_change(attempt: Callable[[Settings], Plan], rounds: Iterable[Iterable[Settings]]) -> Plan | None:
    """Tries changes of settings, round by round, and returns the best plan that fits, or None.

    The search stops after the first round with a safe plan: one that has enough memory and does not depend on
    which nodes Ray picks. Among equally safe plans, the fewest changes win, and then the most GPUs.
    """
    found = []
    tries = itertools.count()
    for candidates in rounds:
        for settings in itertools.takewhile(lambda _: next(tries) < MAX_TRIES, candidates):
            try:
                plan = attempt(settings)
            except BadInput:
                continue
            if plan.fits and plan.change:
                found.append(plan)
        if any(not plan.tight and not plan.outcome.blocked for plan in found):
            break
    found.sort(key=lambda plan: (plan.tight, bool(plan.outcome.blocked), len(plan.change), -plan.devices))
    return found[0] if found else None


def amounts(bundle: dict[str, float]) -> str:
    """Describes a bundle of resources in words, such as "2 CPUs and 1 GPU"."""
    words = []
    for name, amount in bundle.items():
        if name in ("CPU", "GPU", "NPU"):
            words.append(count(amount, name))
        else:
            words.append(f"{amount:g} of the resource {name}")
    return " and ".join(words) or "nothing"


def size(amount: float) -> str:
    """Formats a number of bytes in GiB."""
    return f"{amount / GIB:.1f} GiB"


def _why_never(demand: Demand, nodes: list[Capacity], blocked: Claim | None) -> str:
    """Explains why a job can never be placed. `blocked` is the resource claim that found no room."""
    if blocked and blocked.locations:
        return _why_not_there(blocked, nodes)
    shortage = _total_shortage(demand, nodes)
    if shortage:
        return shortage

    assert blocked
    where = "on different nodes" if blocked.strategy in (PINNED, STRICT_SPREAD) else "each on one node"
    labels = "".join(f" with the label {key} = {value}" for key, value in blocked.labels.items())
    beside = "" if placement.room(blocked, nodes) < blocked.count else " beside the other roles"
    offers = []
    for node in nodes:
        offer = amounts({name: node.offer.get(name, 0) for name in blocked.bundle})
        if offer not in offers:
            offers.append(offer)
    return (
        f"the {blocked.name} needs {blocked.count} x ({amounts(blocked.bundle)}), {where}{labels}, and there "
        f"is no room for that{beside} (the nodes have {'; '.join(offers)}); ask for less, or add a node"
    )


def _total_shortage(demand: Demand, nodes: list[Capacity]) -> str | None:
    """Returns a problem if the job needs more of a resource than all nodes have. CPUs are checked last."""
    names = {name for claim in demand.claims for name in claim.bundle}
    for name in sorted(names, key=lambda name: name == "CPU"):
        offered = sum(node.offer.get(name, 0) for node in nodes)
        if demand.total(name) > offered + 1e-6:
            claims = [claim for claim in demand.claims if name in claim.bundle]
            parts = [f"{claim.count * claim.bundle[name]:g} {claim.name}" for claim in claims]
            return (
                f"it needs {amounts({name: demand.total(name)})} ({', '.join(parts)}), but the cluster has "
                f"{offered:g}; ask for less, or add a node"
            )
    return None


def _why_not_there(blocked: Claim, nodes: list[Capacity]) -> str:
    """Explains why a role does not fit on the nodes and GPUs that `[placement.on]` allows it."""
    allowed = locations.within(blocked.locations, nodes)
    needs = f"{blocked.count} x ({amounts(blocked.bundle)})"
    if blocked.devices > 1:
        needs += ", each of one GPU model on one node"

    fits_alone = placement.place([blocked], nodes).verdict != placement.NEVER
    beside = " beside the other roles" if fits_alone else ""
    available = locations.describe(allowed)
    if blocked.devices:
        cpus = sum(node.cpus for node in allowed)
        available += f", with {count(cpus, 'CPU')}"
    return (
        f"the {blocked.name} needs {needs}, and there is no room for that{beside} on the nodes allowed for "
        f"it ({available}); ask for less, or name more in [placement.on]. The cluster has "
        f"{locations.describe(nodes)}"
    )


def _workload_on_gpus(claim: Claim, nodes: list[Capacity], work: Workload) -> Workload:
    """Returns the workload to estimate for a claim: in fp32 if it samples on GPUs that lack bf16."""
    if claim.locations and claim.roles[0] == SAMPLER:
        for node in nodes:
            if any(gpu.lacks_bf16 for gpu in node.gpu_list):
                return replace(work, weight_bytes=4)
    return work


def _check_memory(plan: Plan, shape: Shape, work: Workload) -> None:
    """Estimates the job's GPU and host memory, and adds problems and warnings to the plan."""
    if shape.heads % work.ranks.get(SAMPLER, 1):
        plan.problems.append(
            f"the model's {shape.heads} attention heads do not divide by a tensor parallelism of "
            f"{work.ranks[SAMPLER]}; choose one that does"
        )

    shortages = []
    for index, claim in enumerate(plan.demand.claims):
        if claim.devices and work.ranks.keys() & claim.roles:
            shortages += _check_gpu_memory(plan, index, shape, work)

    for node, need in zip(plan.capacity.nodes, plan.host_bytes(), strict=False):
        if node.memory and need > node.memory:
            shortages.append(f"{node.name} may need {size(need)} of host memory, and has {size(node.memory)}")
            break

    plan.warnings += [f"by the estimate, {shortage}" for shortage in dict.fromkeys(shortages)]
    plan.tight = bool(shortages)


def _check_gpu_memory(plan: Plan, index: int, shape: Shape, work: Workload) -> list[str]:
    """Estimates the GPU memory of the claim at `index`, and returns the shortages that are only likely.

    The estimate goes into `plan.usage`, and a shortage that is certain goes into `plan.problems`.
    """
    claim = plan.demand.claims[index]
    nodes = [node for node in locations.within(claim.locations, plan.capacity.nodes) if node.devices]
    smallest = min((node.gpu_memory for node in nodes if node.gpu_memory), default=None)
    work = _workload_on_gpus(claim, nodes, work)
    use = estimate.usage(shape, work, claim.roles, smallest)
    plan.usage[index] = use

    shortages = []
    phase = max(use.phases, key=use.phases.__getitem__)
    too_small = [node for node in nodes if node.gpu_memory and node.gpu_memory < use.floor]
    large_enough = sum(node.devices for node in nodes if node not in too_small)
    if too_small and large_enough < claim.count * claim.devices:
        plan.problems.append(
            f"{claim.name}: weights and optimizer state alone take {size(use.floor)} on each GPU, but "
            f"{too_small[0].name}'s have {size(too_small[0].gpu_memory or 0)}; split them over more GPUs, "
            f"{plan.demand.thrift}, or take a smaller model"
        )
    elif smallest and use.phases[phase] > smallest:
        peak = f"{size(use.phases[phase])} on each GPU to {phase}"
        shortages.append(f"{claim.name} may need {peak}, and the smallest has {size(smallest)}")

    if smallest and SAMPLER in claim.roles and SAMPLER in work.ranks and work.utilization:
        budget = work.utilization * smallest
        if cache_room(budget, *sampler_need(shape, work)) < 0:
            shortages.append(f"vLLM's share of a GPU, {size(budget)}, cannot hold the model and a sequence")
    return shortages
