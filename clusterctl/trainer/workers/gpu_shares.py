"""Divides a job's GPUs among its learners, critics and engines, so that each kind spans few nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clusterctl.common.config.placement import Placement
from clusterctl.trainer.workers.slot import RoleSlots, Slot


class NodeShare(NamedTuple):
    """How many processes of each kind one node gets.

    In shared mode, `learners` leaves out those that share a GPU with an engine.
    """

    engines: int
    learners: int
    critics: int


def assign_gpus(bundles: list[Slot], layout: Placement) -> RoleSlots:
    """Puts each kind of process on as few nodes as possible, with consecutive ranks on each node.

    Ray places bundles on the nodes in no order, so a node's GPUs are pooled, whichever bundle holds them.
    """
    nodes = _gpus_by_node(bundles)
    shares = divide([len(gpus) for gpus in nodes], layout)
    # Learners without an engine come last, as in `Placement.bundles`.
    in_rank_order = sorted(zip(shares, nodes, strict=True), key=lambda pair: pair[0].learners)

    assigned = RoleSlots(learners=[], critics=[], engines=[])
    width = layout.tensor_parallel
    for share, gpus in in_rank_order:
        engines_end = share.engines * width
        for first in range(0, engines_end, width):
            engine_gpus = tuple(slot.gpus[0] for slot in gpus[first : first + width])
            assigned.engines.append(replace(gpus[first], gpus=engine_gpus))

        learners_start = 0 if layout.mode == "shared" else engines_end
        learners_end = engines_end + share.learners
        assigned.learners.extend(gpus[learners_start:learners_end])
        assigned.critics.extend(gpus[learners_end:])
    return assigned


def _gpus_by_node(bundles: list[Slot]) -> list[list[Slot]]:
    """Returns for each node a slot for each of its GPUs, in the order of addresses and GPU numbers."""
    singles = [single for bundle in bundles for single in bundle.split()]
    singles.sort(key=lambda slot: (slot.ip, len(slot.gpus[0]), slot.gpus))  # the length puts "9" before "10"
    nodes: dict[str, list[Slot]] = {}
    for single in singles:
        nodes.setdefault(single.node_id, []).append(single)
    return list(nodes.values())


def assign_cpus(bundles: list[Slot], layout: Placement) -> RoleSlots:
    """Assigns the processes in the order of the bundles, which Ray has spread over the nodes."""
    training = bundles if layout.mode == "shared" else bundles[layout.engines :]
    return RoleSlots(
        learners=training[: layout.learners],
        critics=training[layout.learners :],
        engines=bundles[: layout.engines],
    )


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
        """A node with learners costs more than all nodes with critics, and those more than engines."""
        total = 0
        if share.learners or (layout.mode == "shared" and share.engines):
            total += base * base
        if share.critics:
            total += base
        if share.engines:
            total += 1
        return total

    # least[n][e, c] is the least cost of e engines and c critics on the first n nodes. The rest are learners.
    least = np.full((len(gpus) + 1, engines + 1, critics + 1), np.inf)
    least[0, 0, 0] = 0
    for node, count in enumerate(gpus):
        for share in _shares(count, layout.tensor_parallel, engines, critics):
            before = least[node, : engines + 1 - share.engines, : critics + 1 - share.critics]
            after = least[node + 1, share.engines :, share.critics :]
            np.minimum(after, before + cost(share), out=after)

    # Walks back from the last node, and takes for each the share that gave the least cost.
    chosen = []
    for node in reversed(range(len(gpus))):
        totals = {
            share: least[node, engines - share.engines, critics - share.critics] + cost(share)
            for share in _shares(gpus[node], layout.tensor_parallel, engines, critics)
        }
        best = min(totals, key=totals.__getitem__)
        chosen.append(best)
        engines -= best.engines
        critics -= best.critics
    return chosen[::-1]


def _shares(gpus: int, width: int, most_engines: int, most_critics: int) -> Iterator[NodeShare]:
    """Yields each way to divide a node's GPUs, where an engine takes `width` of them."""
    for engines in range(min(most_engines, gpus // width) + 1):
        rest = gpus - engines * width
        for critics in range(min(most_critics, rest) + 1):
            yield NodeShare(engines, rest - critics, critics)
