"""Divides a job's GPUs on each node among the roles, so that each role spans as few nodes as possible."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clusterctl.common.config.placement import Placement
from clusterctl.trainer.workers.slot import RoleSlots, Slot


class NodeShare(NamedTuple):
    """The roles on one node. In shared mode, `learners` leaves out those that share a GPU with an engine."""

    engines: int
    learners: int
    critics: int


def assign_gpus(bundles: list[Slot], layout: Placement) -> RoleSlots:
    """Puts each role on as few nodes as possible, and gives the ranks of a node consecutive numbers.

    Ray lays bundles on the nodes in no order, so a node's GPUs are pooled, whichever bundle holds them.
    """
    nodes: dict[str, list[Slot]] = {}
    singles = [single for bundle in bundles for single in bundle.split()]
    for single in sorted(singles, key=lambda slot: (slot.ip, len(slot.gpus[0]), slot.gpus)):
        nodes.setdefault(single.node_id, []).append(single)
    shares = divide([len(gpus) for gpus in nodes.values()], layout)

    learners = []
    critics = []
    engines = []
    width = layout.tensor_parallel
    # Learners without an engine come last, as in `Placement.bundles`.
    for share, gpus in sorted(zip(shares, nodes.values(), strict=True), key=lambda node: node[0].learners):
        sampling = share.engines * width
        for first in range(0, sampling, width):
            own = gpus[first : first + width]
            engines.append(replace(own[0], gpus=tuple(slot.gpus[0] for slot in own)))
        learners += gpus[0 if layout.mode == "shared" else sampling : sampling + share.learners]
        critics += gpus[sampling + share.learners :]
    return RoleSlots(learners, critics, engines)


def assign_cpus(bundles: list[Slot], layout: Placement) -> RoleSlots:
    """Assigns the roles in the order of the bundles, which Ray has spread over the nodes."""
    training = bundles if layout.mode == "shared" else bundles[layout.engines :]
    return RoleSlots(training[: layout.learners], training[layout.learners :], bundles[: layout.engines])


def divide(gpus: Sequence[int], layout: Placement) -> list[NodeShare]:
    """Returns each node's share, given how many GPUs the job holds on each. No engine spans two nodes.

    The learners get the fewest nodes, since they exchange the most; then the critics; then the engines.
    Filling the largest node first would miss that 10 learners and 8 critics fit 8 + 5 + 5 as 5 + 5 and 8.
    """
    assert layout.engines
    engines = layout.engines
    critics = layout.critics
    base = len(gpus) + 1

    def cost(share: NodeShare) -> int:
        learns = share.learners > 0 or (layout.mode == "shared" and share.engines > 0)
        return (learns * base + (share.critics > 0)) * base + (share.engines > 0)

    # least[n][e, c] is the least cost of e engines and c critics on the first n nodes. The rest are learners.
    least = np.full((len(gpus) + 1, engines + 1, critics + 1), np.inf)
    least[0, 0, 0] = 0
    for node, count in enumerate(gpus):
        for share in _shares(count, layout.tensor_parallel, engines, critics):
            before = least[node, : engines + 1 - share.engines, : critics + 1 - share.critics]
            after = least[node + 1, share.engines :, share.critics :]
            np.minimum(after, before + cost(share), out=after)

    chosen = []
    for node in reversed(range(len(gpus))):
        totals = {
            share: least[node, engines - share.engines, critics - share.critics] + cost(share)
            for share in _shares(gpus[node], layout.tensor_parallel, engines, critics)
        }
        chosen.append(best := min(totals, key=totals.__getitem__))
        engines = engines - best.engines
        critics = critics - best.critics
    return chosen[::-1]


def _shares(gpus: int, width: int, most_engines: int, most_critics: int) -> Iterator[NodeShare]:
    for engines in range(min(most_engines, gpus // width) + 1):
        rest = gpus - engines * width
        for critics in range(min(most_critics, rest) + 1):
            yield NodeShare(engines, rest - critics, critics)
