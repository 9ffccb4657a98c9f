"""What an engine is given, and what it answers."""

from dataclasses import dataclass, field

from clusterctl.config.job import Job


@dataclass(frozen=True)
class Capacity:
    """What one live node offers in all, whether or not it is in use now."""

    name: str
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Launch:
    job: Job  # with everything that the user left to the planner filled in
    command: list[str]  # run by the runner; a first word of "python" is the runtime's interpreter
    bundles: list[dict[str, float]]  # Ray resources that the job will hold, each on one node
    notes: list[str] = field(default_factory=list)  # the layout in words, shown before the start
