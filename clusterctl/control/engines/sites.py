"""Where the roles of a layout may lie, once the planner has turned `[placement.on]` into sites."""

from collections.abc import Sequence

from clusterctl.common.config.placement import Placement
from clusterctl.common.runfolder.spec import SeatRequest
from clusterctl.control.console import count
from clusterctl.control.engines.base import Capacity, Claim
from clusterctl.errors import BadSetting
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.fitting import selects

Sites = tuple[str, ...]  # none allow everything


def within(sites: Sequence[str] | None, nodes: Sequence[Capacity]) -> list[Capacity]:
    """The nodes of these sites, each with only the cards that they allow."""
    cut = [node.within(sites) for node in nodes]
    return [node for node in cut if node.cpus or node.gpus or not sites]


def common(first: Sequence[str] | None, second: Sequence[str] | None) -> Sites:
    """The sites that lie in both."""
    if not first or not second:
        return tuple(first or second or ())
    pairs = [(site, second) for site in first] + [(site, first) for site in second]
    return tuple(dict.fromkeys(site for site, other in pairs if {site, site.partition(":")[0]} & {*other}))


def of_bundles(layout: Placement) -> list[Sites]:
    """The sites of each of `layout.bundles()`."""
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


def room(sites: Sequence[str] | None, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """How many ranks the sites take by default: one a GPU, or one a node on CPUs."""
    return sum(int(node.gpus) if on_gpus else node.cpus >= 1 for node in within(sites, nodes))


def most_learners(layout: Placement, nodes: Sequence[Capacity], on_gpus: bool) -> int:
    """In split mode the learners leave the engines their number; or half, if those have no other place."""
    on = layout.on

    def beyond(sites: Sequence[str] | None) -> int:
        """The room of these sites that the learners cannot use."""
        both = common(sites, on.learners)
        is_apart = bool(sites and on.learners and not both)
        return room(sites, nodes, on_gpus) - (0 if is_apart else room(both, nodes, on_gpus))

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
    if not any(claim.sites for claim in claims):
        return []

    def sites(claim: Claim) -> list[str]:
        labelled = [node.site for node in nodes if selects(claim.labels, node.labels)] or [""]
        return labelled if claim.labels else [*claim.sites]

    return [
        SeatRequest(roles=[*claim.roles], count=claim.count, bundle=claim.bundle, sites=sites(claim))
        for claim in claims
    ]


def assign(claims: Sequence[SeatRequest], nodes: Sequence[Capacity]) -> list[list[seating.Spot]] | None:
    rooms = [seating.Room(node.site, node.offer, [card.model for card in node.gpu_cards]) for node in nodes]
    return seating.assign(claims, rooms)


def describe(nodes: Sequence[Capacity]) -> str:
    """As in "n1: 2 x Tesla T4; n2: 8 CPUs"."""

    def has(node: Capacity) -> str:
        models = [card.model for card in node.gpu_cards]
        each = {model: models.count(model) for model in models}
        parts = [f"{number} x {model}" if model else count(number, "GPU") for model, number in each.items()]
        return " and ".join(parts) or count(node.cpus, "CPU")

    return "; ".join(f"{node.name}: {has(node)}" for node in nodes)
