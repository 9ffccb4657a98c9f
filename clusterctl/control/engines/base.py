"""An engine's input, the nodes' capacity, and its output, a command with its resource demand."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from clusterctl.common.config.job import Job
from clusterctl.common.runfolder.spec import SeatRequest
from clusterctl.control.engines.batches import Batches
from clusterctl.control.engines.memory.work import Workload
from clusterctl.runner.queue import seating

Bundle = dict[str, float]
Settings = dict[str, Any]  # dotted keys, as for --set; None leaves a key to the planner

# How Ray is asked for a claim's bundles. The first four are its strategies for a placement group.
PACK = "PACK"
SPREAD = "SPREAD"
STRICT_PACK = "STRICT_PACK"
STRICT_SPREAD = "STRICT_SPREAD"
ACTORS = "actors"  # no placement group: each bundle goes wherever there is room
PINNED = "pinned"  # each bundle goes to a different node, chosen without regard to free room


FIRST_WITH_BF16 = 8.0  # the compute capability of Ampere


class Gpu(NamedTuple):
    """One GPU. A field whose value is unknown is empty or None."""

    model: str = ""
    memory: int | None = None
    capability: float | None = None

    @property
    def lacks_bf16(self) -> bool:
        return (self.capability or FIRST_WITH_BF16) < FIRST_WITH_BF16


@dataclass(frozen=True)
class Capacity:
    """All the resources that one node offers, including those that are in use now."""

    name: str
    cpus: float
    gpus: float
    resources: Bundle = field(default_factory=dict)  # NPU and custom resources
    labels: dict[str, str] = field(default_factory=dict)
    gpu_memory: int | None = None  # of its smallest GPU or NPU
    memory: int | None = None
    head: bool = False
    exclusive: bool = False  # one of its GPUs admits only one process at a time
    known_gpus: tuple[Gpu, ...] = ()  # its GPUs; empty if their models are unknown
    address: str = ""  # set for a node that has no name in Ray

    @property
    def location(self) -> str:
        """The name by which a planned job's `[placement.on]` refers to this node."""
        return self.address or self.name

    @property
    def gpu_list(self) -> tuple[Gpu, ...]:
        """One entry for each GPU of the node, with an empty model name if the models are unknown."""
        count = int(self.gpus)
        if self.known_gpus:
            return self.known_gpus[:count]
        return (Gpu(memory=self.gpu_memory),) * count

    def within(self, locations: Sequence[str] | None) -> Self:
        """Returns this node reduced to the GPUs that `locations` (each NODE or NODE:GPU_MODEL) allow.

        A node that the locations exclude is left with no GPUs and no CPUs. No locations allow everything.
        """
        if not locations or self.location in locations:
            return self

        allowed = tuple(gpu for gpu in self.gpu_list if seating.allows(locations, self.location, gpu.model))
        memory = min((gpu.memory for gpu in allowed if gpu.memory), default=None)
        cpus = self.cpus if allowed else 0.0
        return replace(self, cpus=cpus, gpus=len(allowed), known_gpus=allowed, gpu_memory=memory)

    @property
    def offer(self) -> Bundle:
        """All the node's resources, by their names in Ray."""
        return {"CPU": self.cpus, "GPU": self.gpus} | self.resources

    @property
    def devices(self) -> int:
        """The number of the node's GPUs, or of its NPUs if it has no GPU."""
        return int(self.gpus or self.resources.get("NPU", 0))


@dataclass(frozen=True)
class Claim:
    """A request for `count` equal bundles of Ray resources, for the roles that will share those bundles.

    Each bundle must fit on one node. With the strategy STRICT_PACK, one bundle stands for a whole placement
    group.
    """

    roles: tuple[str, ...]
    count: int
    bundle: Bundle
    strategy: str = PACK
    labels: dict[str, str] = field(default_factory=dict)
    locations: tuple[str, ...] = ()  # the nodes or GPU models that `[placement.on]` allows; empty for all

    @property
    def name(self) -> str:
        return " + ".join(self.roles)

    @property
    def devices(self) -> float:
        """The number of GPUs or NPUs in one bundle."""
        return self.bundle.get("GPU") or self.bundle.get("NPU", 0)


@dataclass
class Demand:
    """What a trainer's command will request from Ray, with the problems and warnings in its settings."""

    command: list[str]  # the trainer's own command, without our wrappers
    claims: list[Claim]  # in the order in which they are made
    batches: Batches | None = None
    workload: Workload | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    misfit: str | None = None  # the engine's message for why the claims cannot be met
    moves: list[Settings] = field(default_factory=list)  # changes to suggest if the job does not fit
    thrift: str = "offload the optimizer"  # advice on how to save GPU memory without adding GPUs
    options: dict[str, Any] = field(default_factory=dict)  # those of OpenRLHF's or verl's command
    known: bool = True  # False if the command may take more resources than the claims say

    def total(self, resource: str) -> float:
        """Returns the amount of one resource, such as "GPU", that all claims request together."""
        return round(sum(claim.count * claim.bundle.get(resource, 0) for claim in self.claims), 4)


@dataclass(frozen=True)
class Launch:
    """A job that is ready to submit: its command, and the resources that it will hold."""

    job: Job  # with everything that the user left to the planner filled in
    command: list[str]  # run by the runner; a first word of "python" is the runtime's interpreter
    bundles: list[Bundle]  # Ray resources that the job will hold, each on one node
    notes: list[str] = field(default_factory=list)  # the layout in words, shown before the start
    demand: Demand = field(default_factory=lambda: Demand([], []))
    zero_stage: int | None = None  # the planner's choice, for a job that leaves it out
    smaller: list["Launch"] = field(default_factory=list)  # fallbacks for `recovery.shrink`, largest first
    seating: list[SeatRequest] = field(default_factory=list)  # the same bundles, with `[placement.on]`
