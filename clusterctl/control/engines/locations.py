"""Where the roles of a layout may lie, once the planner has turned `[placement.on]` into locations."""

from collections.abc import Sequence

from clusterctl.common.config.placement import Placement
from clusterctl.common.runfolder.spec import SeatRequest
from clusterctl.control.console import count
from clusterctl.control.engines.base import Capacity, Claim
from clusterctl.errors import BadSetting
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.fitting import selects

Locations = tuple[str, ...]  # none allow everything


def within(locations: Sequence[str] | None, nodes: Sequence[Capacity]) -> list[Capacity]:
    """The nodes of these locations, each with only the cards that they allow."""
    cut = [node.within(locations) for node in nodes]
    return [node for node in cut if node.cpus or node.gpus or not locations]


def common(first: Sequence[str] | None, second: Sequence[str] | None) -> Locations:
    """The locations that lie in both."""
    if not first or not second:
        return tuple(first or second or ())
    pairs = [(location, second) for location in first] + [(location, first) for location in second]
    return tuple(
        dict.fromkeys(
            location for location, other in pairs if {location, location.partition(":")[0]} & {*other}
        )
    )


def of_bundles(layout: Placement) -> list[Locations]:
    """The locations of each of `layout.bundles()`."""
    assert layout.learners and layout.engines
    on = layout.on
    shared = layout.mode == "shared"
    engines = common(on.engines, on.learners) if shared else tuple(on.engines or ())
    if on.engines and not engines:
        raise BadSetting(
            'placement.mode is "shared", so the engines lie where the learners do, but placement.on.engines '
            f"({', '.join(on.engines)}) and placement.on.learners ({', '.join(on.learners or ())}) have "
            'nothing in common; set the mode to "split", or remove it',
            key="placement.mode",
        )
    alone = layout.learners - shared * layout.engines * layout.tensor_parallel
    learners = tuple(on.learners or ())
    critics = tuple(on.critics or ())
    return [engines] * layout.engines + [learners] * alone + [critics] * layout.critics


def room(locations: Sequence[str] | None, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """How many ranks the locations take by default: one a GPU, or one a node on CPUs."""
    return sum(int(node.gpus) if on_gpus else node.cpus >= 1 for node in within(locations, nodes))


def most_learners(layout: Placement, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """In split mode the learners leave the engines their number; or half, if those have no other place."""
    on = layout.on

    def beyond(locations: Sequence[str] | None) -> int:
        """The room of these locations that the learners cannot use."""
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
    """The claims as the queue seats them; none if Ray may put them anywhere."""
    if not any(claim.locations for claim in claims):
        return []

    def locations(claim: Claim) -> list[str]:
        labelled = [node.location for node in nodes if selects(claim.labels, node.labels)] or [""]
        return labelled if claim.labels else [*claim.locations]

    return [
        SeatRequest(roles=[*claim.roles], count=claim.count, bundle=claim.bundle, sites=locations(claim))
        for claim in claims
    ]


def assign(claims: Sequence[SeatRequest], nodes: Sequence[Capacity]) -> list[list[seating.Spot]] | None:
    rooms = [
        seating.Room(node.location, node.offer, [card.model for card in node.gpu_list]) for node in nodes
    ]
    return seating.assign(claims, rooms)


def describe(nodes: Sequence[Capacity]) -> str:
    """As in "n1: 2 x Tesla T4; n2: 8 CPUs"."""

    def has(node: Capacity) -> str:
        models = [card.model for card in node.gpu_list]
        each = {model: models.count(model) for model in models}
        parts = [f"{number} x {model}" if model else count(number, "GPU") for model, number in each.items()]
        return " and ".join(parts) or count(node.cpus, "CPU")

    return "; ".join(f"{node.name}: {has(node)}" for node in nodes)
