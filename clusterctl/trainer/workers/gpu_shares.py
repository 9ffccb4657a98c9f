"""Divides a job's GPUs on each node among the roles, so that each role spans as few nodes as possible."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clusterctl.config.ppo import Placement


class NodeShare(NamedTuple):
    """The roles on one node. In shared mode, `learners` leaves out those that share a GPU with an engine."""

    engines: int
    learners: int
    critics: int


def divide(gpus: Sequence[int], layout: Placement) -> list[NodeShare]:
    """Returns each node's share, given how many GPUs the job holds on each. No engine spans two nodes.

    The learners get the fewest nodes, since they exchange the most; then the critics; then the engines.
    Filling the largest node first would miss that 10 learners and 8 critics fit 8 + 5 + 5 as 5 + 5 and 8.
    """
    assert layout.engines
    engines, critics, base = layout.engines, layout.critics, len(gpus) + 1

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
        engines, critics = engines - best.engines, critics - best.critics
    return chosen[::-1]


def _shares(gpus: int, width: int, most_engines: int, most_critics: int) -> Iterator[NodeShare]:
    for engines in range(min(most_engines, gpus // width) + 1):
        rest = gpus - engines * width
        for critics in range(min(most_critics, rest) + 1):
            yield NodeShare(engines, rest - critics, critics)
