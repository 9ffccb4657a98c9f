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
ACTORS = "actors"  # no group: each goes wherever there is room
PINNED = "pinned"  # each to another node, chosen without regard to room


FIRST_WITH_BF16 = 8.0  # the compute capability of Ampere


class Gpu(NamedTuple):
    """One card. What is not known is empty."""

    model: str = ""
    memory: int | None = None
    capability: float | None = None

    @property
    def lacks_bf16(self) -> bool:
        return (self.capability or FIRST_WITH_BF16) < FIRST_WITH_BF16


@dataclass(frozen=True)
class Capacity:
    """What one node offers in all, whether or not it is in use now."""

    name: str
    cpus: float
    gpus: float
    resources: Bundle = field(default_factory=dict)  # NPU and custom resources
    labels: dict[str, str] = field(default_factory=dict)
    gpu_memory: int | None = None  # of its smallest GPU or NPU
    memory: int | None = None
    head: bool = False
    exclusive: bool = False  # a GPU of it admits one process at a time
    known_gpus: tuple[Gpu, ...] = ()  # where their models are known
    address: str = ""  # of a node that Ray knows by no name

    @property
    def location(self) -> str:
        """Its name in a planned job's `[placement.on]`."""
        return self.address or self.name

    @property
    def gpu_list(self) -> tuple[Gpu, ...]:
        return (self.known_gpus or (Gpu(memory=self.gpu_memory),) * int(self.gpus))[: int(self.gpus)]

    def within(self, locations: Sequence[str] | None) -> Self:
        """The node with only the cards that these locations allow, and with nothing if it lies outside them."""
        if not locations or self.location in locations:
            return self
        cards = tuple(card for card in self.gpu_list if seating.allows(locations, self.location, card.model))
        memory = min((card.memory for card in cards if card.memory), default=None)
        return replace(
            self, cpus=self.cpus * bool(cards), gpus=len(cards), known_gpus=cards, gpu_memory=memory
        )

    @property
    def offer(self) -> Bundle:
        return {"CPU": self.cpus, "GPU": self.gpus} | self.resources

    @property
    def devices(self) -> int:
        return int(self.gpus or self.resources.get("NPU", 0))


@dataclass(frozen=True)
class Claim:
    """`count` equal bundles, each on one node. Under STRICT_PACK a bundle stands for a whole group."""

    roles: tuple[str, ...]
    count: int
    bundle: Bundle
    strategy: str = PACK
    labels: dict[str, str] = field(default_factory=dict)
    locations: tuple[str, ...] = ()  # from `[placement.on]`; none allow everything

    @property
    def name(self) -> str:
        return " + ".join(self.roles)

    @property
    def devices(self) -> float:
        """The GPUs or NPUs of one bundle."""
        return self.bundle.get("GPU") or self.bundle.get("NPU", 0)


@dataclass
class Demand:
    """The resources that a trainer's command will request, and the rules that it must obey."""

    command: list[str]  # the trainer's own
    claims: list[Claim]  # in the order in which they are made
    batches: Batches | None = None
    workload: Workload | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    misfit: str | None = None  # the engine's message for why the claims cannot be met
    moves: list[Settings] = field(default_factory=list)  # changes that may help if it does not fit
    thrift: str = "offload the optimizer"  # the way to hold less on a GPU, besides more GPUs
    options: dict[str, Any] = field(default_factory=dict)  # those of OpenRLHF's or verl's command
    known: bool = True  # otherwise the command may take more than the claims

    def total(self, resource: str) -> float:
        return round(sum(claim.count * claim.bundle.get(resource, 0) for claim in self.claims), 4)


@dataclass(frozen=True)
class Launch:
    job: Job  # with everything that the user left to the planner filled in
    command: list[str]  # run by the runner; a first word of "python" is the runtime's interpreter
    bundles: list[Bundle]  # Ray resources that the job will hold, each on one node
    notes: list[str] = field(default_factory=list)  # the layout in words, shown before the start
    demand: Demand = field(default_factory=lambda: Demand([], []))
    zero_stage: int | None = None  # the planner's choice, for a job that leaves it out
    smaller: list["Launch"] = field(default_factory=list)  # for `recovery.shrink`, the largest first
    seating: list[SeatRequest] = field(default_factory=list)  # the same bundles, with `[placement.on]`
