"""Reads the seats that the queue has given a job with `[placement.on]`, and puts processes in them.

A seat is the node, and possibly the GPUs, that the queue has chosen for one bundle.
"""

import json
import os
from dataclasses import replace

from clusterctl.common.config.placement import Placement
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import Seat
from clusterctl.errors import Error
from clusterctl.trainer.workers.slot import RoleSlots, Slot


def of(layout: Placement) -> list[Seat]:
    """Returns the seat of each of the layout's bundles, or an empty list if Ray may put them anywhere."""
    if not layout.on.given:
        return []
    seats: list[Seat] = json.loads(os.environ.get(protocol.SEATS, "[]"))
    needed = len(layout.bundles())
    if len(seats) < needed:
        raise Error("the cluster cannot hold the job where [placement.on] says; see `clusterctl plan`")
    return seats[-needed:]  # if the driver has a seat, that comes first


def bundles_to_request(layout: Placement, seats: list[Seat]) -> list[dict[str, float]]:
    """Returns the bundles to ask Ray for. One whose seat already names its GPUs asks for no GPU."""
    bundles = layout.bundles()
    for bundle, seat in zip(bundles, seats, strict=False):
        if seat["cards"]:
            del bundle["GPU"]
    return bundles


def assign(bundles: list[Slot], seats: list[Seat], layout: Placement) -> RoleSlots:
    """Gives each bundle the process that it was seated for. A node's learners get consecutive ranks."""
    slots = []
    for slot, seat in zip(bundles, seats, strict=True):
        gpus = tuple(seat["cards"]) if seat["cards"] else slot.gpus
        slots.append(replace(slot, gpus=gpus))

    training = slots if layout.mode == "shared" else slots[layout.engines :]
    ranks = [single for slot in training for single in slot.split()]
    nodes = [slot.node_id for slot in ranks]
    learners = sorted(ranks[: layout.learners], key=lambda slot: nodes.index(slot.node_id))
    return RoleSlots(learners, critics=ranks[layout.learners :], engines=slots[: layout.engines])
