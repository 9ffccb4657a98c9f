"""The places that the queue has given a job with `[placement.on]`, and the roles that lie in them."""

import json
import os
from dataclasses import replace

from clusterctl.common.config.placement import Placement
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import Seat
from clusterctl.errors import Error
from clusterctl.trainer.workers.slot import RoleSlots, Slot


def of(layout: Placement) -> list[Seat]:
    """Returns the seat of each of the layout's bundles; none if Ray may put them anywhere."""
    if not layout.on.given:
        return []
    seats: list[Seat] = json.loads(os.environ.get(protocol.SEATS, "[]"))
    if len(seats) < len(layout.bundles()):
        raise Error("the cluster cannot hold the job where [placement.on] says; see `clusterctl plan`")
    return seats[-len(layout.bundles()) :]  # a driver's comes first


def asked_of_ray(layout: Placement, seats: list[Seat]) -> list[dict[str, float]]:
    """Returns the layout's bundles, less the cards that the seats bring."""
    bundles = layout.bundles()
    for bundle, seat in zip(bundles, seats, strict=False):
        if seat["cards"]:
            del bundle["GPU"]
    return bundles


def assign(bundles: list[Slot], seats: list[Seat], layout: Placement) -> RoleSlots:
    """Each bundle holds the role that it was seated for. The learners of a node get consecutive numbers."""
    slots = [
        replace(slot, gpus=(*seat["cards"],) or slot.gpus) for slot, seat in zip(bundles, seats, strict=True)
    ]
    training = slots if layout.mode == "shared" else slots[layout.engines :]
    ranks = [single for slot in training for single in slot.split()]
    nodes = [slot.node_id for slot in ranks]
    learners = sorted(ranks[: layout.learners], key=lambda slot: nodes.index(slot.node_id))
    return RoleSlots(learners, ranks[layout.learners :], slots[: layout.engines])
