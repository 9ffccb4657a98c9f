"""Works out which nodes and GPUs each role of a job may use, under the job's `[placement.on]`.

The planner hardware already turned that table into locations. A location is `NODE`, for a whole node, or
`NODE:GPU_MODEL`, for the node's GPUs of one model. An empty list of locations allows everything.
"""

from collections.abc import Sequence

from clusterctl.common.config.placement import Placement
from clusterctl.common.runfolder.spec import SeatRequest
from clusterctl.control.console import count
from clusterctl.control.engines.base import Capacity, Claim
from clusterctl.errors import BadSetting
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.fitting import selects

Locations = tuple[str, ...]  # empty to allow everything


def within(locations: Sequence[str] | None, nodes: Sequence[Capacity]) -> list[Capacity]:
    """Returns the nodes that the locations allow, each reduced to its allowed GPUs."""
    cut = [node.within(locations) for node in nodes]
    return [node for node in cut if node.cpus or node.gpus or not locations]


def common(first: Sequence[str] | None, second: Sequence[str] | None) -> Locations:
    """Returns the intersection of two lists of locations. `NODE` includes every `NODE:GPU_MODEL`."""
    if not first or not second:
        return tuple(first or second or ())

    def is_within(location: str, others: Sequence[str]) -> bool:
        node_name = location.partition(":")[0]
        return location in others or node_name in others

    shared = [location for location in first if is_within(location, second)]
    shared += [location for location in second if is_within(location, first)]
    return tuple(dict.fromkeys(shared))


def of_bundles(layout: Placement) -> list[Locations]:
    """Returns the allowed locations (nodes or GPU models) for each bundle of `layout.bundles()`."""
    assert layout.learners and layout.engines
    on = layout.on
    shared = layout.mode == "shared"
    engines = common(on.engines, on.learners) if shared else tuple(on.engines or ())
    if on.engines and not engines:
        raise BadSetting(
            'placement.mode is "shared", so the engines use the learners\' GPUs, but placement.on.engines '
            f"({', '.join(on.engines)}) and placement.on.learners ({', '.join(on.learners or ())}) have "
            'nothing in common; set the mode to "split", or remove it',
            key="placement.mode",
        )

    alone = layout.learners  # the learners that share no bundle with an engine
    if shared:
        alone -= layout.engines * layout.tensor_parallel
    learners = tuple(on.learners or ())
    critics = tuple(on.critics or ())
    return [engines] * layout.engines + [learners] * alone + [critics] * layout.critics


def room(locations: Sequence[str] | None, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """Returns how many ranks the locations hold by default: one per GPU, or one per node for a CPU job."""
    allowed = within(locations, nodes)
    if on_gpus:
        return sum(int(node.gpus) for node in allowed)
    return sum(1 for node in allowed if node.cpus >= 1)


def most_learners(layout: Placement, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """Returns the most learners that fit while leaving room for the critics and sampling engines.

    In split mode, room is left for `placement.engines`. If that is unset and the engines have no GPUs of
    their own, the learners take half.
    """
    on = layout.on

    def beyond(locations: Sequence[str] | None) -> int:
        """Returns how many ranks these locations hold outside the learners' locations."""
        both = common(locations, on.learners)
        is_apart = bool(locations and on.learners and not both)
        return room(locations, nodes, on_gpus) - (0 if is_apart else room(both, nodes, on_gpus))

    own = room(on.learners, nodes, on_gpus) - max(0, layout.critics - beyond(on.critics))
    if layout.mode == "shared":
        return own
    if layout.engines:
        return own - max(0, layout.engines * layout.tensor_parallel - beyond(on.engines))
    if beyond(on.engines) >= layout.tensor_parallel:
        return own
    return max(own // 2, own - room(on.engines, nodes, on_gpus))


def requests(claims: Sequence[Claim], nodes: Sequence[Capacity]) -> list[SeatRequest]:
    """Converts claims into the requests by which the queue picks a node and GPUs for each bundle.

    Returns an empty list if no claim is restricted to locations, as Ray then places the bundles.
    """
    if not any(claim.locations for claim in claims):
        return []

    found = []
    for claim in claims:
        allowed = list(claim.locations)
        if claim.labels:
            labelled = [node.location for node in nodes if selects(claim.labels, node.labels)]
            allowed = labelled or [""]  # "" matches no node, whereas an empty list would match all
        found.append(SeatRequest(roles=[*claim.roles], count=claim.count, bundle=claim.bundle, sites=allowed))
    return found


def assign(claims: Sequence[SeatRequest], nodes: Sequence[Capacity]) -> list[list[seating.Spot]] | None:
    """Assigns each requested bundle to an idle node as the queue would. Returns None if they do not fit."""
    rooms = []
    for node in nodes:
        models = [gpu.model for gpu in node.gpu_list]
        rooms.append(seating.Room(node.location, node.offer, models))
    return seating.assign(claims, rooms)


def describe(nodes: Sequence[Capacity]) -> str:
    """Describes the nodes' hardware for a message, as in "n1: 2 x Tesla T4; n2: 8 CPUs"."""

    def hardware(node: Capacity) -> str:
        models = [gpu.model for gpu in node.gpu_list]
        each = {model: models.count(model) for model in models}
        parts = [f"{number} x {model}" if model else count(number, "GPU") for model, number in each.items()]
        return " and ".join(parts) or count(node.cpus, "CPU")

    return "; ".join(f"{node.name}: {hardware(node)}" for node in nodes)
