"""The specs that the control side sends to the runner, as JSON."""

from typing import Any, NotRequired, TypedDict

from clusterctl.common.runfolder.record import Record
from clusterctl.node.runs.run_models import SavedModel

NODE_LABEL = "clusterctl/node"  # the Ray label that holds a node's name in the inventory
STACKS = "stacks"  # in a run folder: a file for each time that the run was stuck


class SeatRequest(TypedDict):
    """A number of equal bundles of a job with `[placement.on]`, and the nodes where they may go.

    runner/queue/seating.py finds their places.
    """

    roles: list[str]
    count: int
    bundle: dict[str, float]
    sites: list[str]  # each is NODE or NODE:GPU_MODEL; an empty list allows every node


class Seat(TypedDict):
    """The node and the GPUs that the queue gives to one bundle of a job with `[placement.on]`."""

    node: str  # Ray's ID
    cards: list[str]  # GPUs that are leased and withheld from Ray. If empty, Ray chooses the GPUs


class SmallerLayout(TypedDict):
    """A layout with fewer workers, which a run with `recovery.shrink` may switch to after losing a node."""

    placement: dict[str, Any]  # the job's table
    zero_stage: NotRequired[int | None]  # fewer learners each hold more
    bundles: list[tuple[int, dict[str, float]]]  # how many of each
    seating: NotRequired[list[SeatRequest]]


class CopiesSpec(TypedDict):
    """How many backups of a run's checkpoint to keep, and where other nodes may store them."""

    count: int  # beside the head's own
    folders: dict[str, str]  # the runs folder of each other node, by its name


class Origin(TypedDict):
    """Where a model that the job names as `run:` came from."""

    asked: str  # as the user wrote it
    source: str  # the same with the run's ID, and the step in place of `best`
    run: str
    model: SavedModel
    path: str  # of its snapshot, on every node


class RunSpec(TypedDict):
    """What to run, for one Ray job: a new run, a resume, or a revival after a restart of the head."""

    id: str
    submission: str  # the ID of the Ray job
    after: str | None  # the submission that this one follows; None for a new run
    cluster: str | None
    runs: str  # the folder that holds the run folders
    readers: str  # the inventory's `run_readers`
    asked: dict[str, Any]  # the job as the user wrote it
    job: dict[str, Any]  # the job as planned, with every default
    set: list[str]  # the --set values
    settings: list[str]  # the same without `env.` values, which may be passwords
    command: list[str]
    bundles: list[dict[str, float]]  # the resources that the job waits for in the queue
    runtime_env: dict[str, Any]  # Ray's
    resume: bool  # `submit --resume` made this spec
    resumes: bool  # the engine saves when asked to stop, and can go on from a checkpoint
    owner: NotRequired[str]  # who submitted or resumed it
    trial: NotRequired[bool]  # the data and the reward are tried before the job queues
    sweep: NotRequired[str]  # the ID of the sweep that the run is part of
    sources: NotRequired[dict[str, Origin]]  # by the job's key
    record: NotRequired[Record]
    earlier_versions: NotRequired[dict[str, str]]  # of the packages of the run that it resumes or repeats
    seating: NotRequired[list[SeatRequest]]  # the same bundles, with `[placement.on]`
    smaller: NotRequired[list[SmallerLayout]]  # the largest first
    copies: NotRequired[CopiesSpec]
    revivals: NotRequired[int]  # 1 for a revival


class PlacementSpec(TypedDict):
    """The resources on which runner/launch/place.py runs a command, as one driver or as several ranks."""

    count: int  # of bundles
    bundle: dict[str, float]
    labels: dict[str, str]  # that a driver's node must have
    ranks: bool  # the command runs once in each bundle, with torchrun's variables
