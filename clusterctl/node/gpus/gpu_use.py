"""Says of each of this node's GPUs whether it is free, whose it is, or why it has failed."""

from __future__ import annotations

import re
from typing import TypedDict

from .. import service
from ..host import procs
from ..records import ServiceState
from . import gpu_health, leases
from .gpu_health import CardHealth, GpuUser

FREE = "free"
OURS = "ours"
LEASED = "leased"
OUTSIDE = "outside"
FAILED = "failed"


class CardUse(TypedDict):
    index: int
    state: str  # one of the five above
    holder: str  # the other cluster that has leased it
    fault: str
    warning: str
    users: list[GpuUser]  # the processes on it that are not this cluster's


class NodeGpuUse(TypedDict):
    """The use of a node's GPUs, or the failure of its driver."""

    cards: list[CardUse]  # empty if the driver has failed
    fault: str
    fault_kind: str  # with a `fault`: the `kind` of a gpu_health.DriverFailure


def look(
    cluster: str, leased_as: str, count: int | None, ignore: str, seconds: float = gpu_health.SECONDS
) -> NodeGpuUse:
    """Returns the use of the `count` GPUs that the cluster's Ray has, or of all GPUs if `count` is None."""
    try:
        found = gpu_health.survey(seconds, ignore)
    except gpu_health.DriverFailure as error:
        return NodeGpuUse(cards=[], fault=str(error), fault_kind=error.kind)
    state = service.state(cluster)
    cards = [(card["uuid"], card) for card in found] if count is None else _given(found, state, count)
    busy = any(card["users"] for _, card in cards)
    ours = procs.members(cluster, [state.get("supervisor"), state.get("ray")]) if busy else set()
    holders = leases.survey()[0]
    us = leases.holder_for(leased_as)
    uses = [_use(card, holders.get(leases.key(name)), us, ours) for name, card in cards]
    return NodeGpuUse(cards=uses, fault="", fault_kind="")


def _use(card: CardHealth, holder: leases.Holder | None, us: leases.Holder, ours: set[int]) -> CardUse:
    others = [user for user in card["users"] if user["pid"] not in ours]
    if card["fault"]:
        state = FAILED
    elif holder:
        state = OURS if holder == us else LEASED
    else:
        state = OUTSIDE if others else OURS if card["users"] else FREE
    whose = str(holder) if holder and holder != us else ""
    return CardUse(
        index=card["index"],
        state=state,
        holder=whose,
        fault=card["fault"],
        warning=card["warning"],
        users=others,
    )


def _given(found: list[CardHealth], state: ServiceState, count: int) -> list[tuple[str, CardHealth]]:
    """Returns Ray's cards, each with the name that it is leased by. The driver may list none of them."""
    lost = (card for card in found if not card["uuid"])
    cards = []
    for at, word in enumerate((_visible(state) or list(map(str, range(count))))[:count]):
        declared = CardHealth(
            index=int(word) if word.isdigit() else at, uuid="", fault="", warning="", users=[]
        )
        named = (card for card in found if word == str(card["index"]) or card["uuid"].startswith(word))
        card = next(named, None) or (declared if word.isdigit() else next(lost, declared))
        cards.append((card["uuid"] or word, card))
    return cards


def _visible(state: ServiceState) -> list[str]:
    """Ray's own environment has what `activate` set. A container's is known only from the spec."""
    env = dict(state["spec"]["runtime"]["env"]) if "spec" in state else {}
    env.update(procs.environment(procs.living(state.get("ray"))))
    return re.findall(r"[^, ]+", env.get("CUDA_VISIBLE_DEVICES", ""))
