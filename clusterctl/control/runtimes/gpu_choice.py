"""Chooses which of a node's GPUs the cluster uses, and reports what prevents their use. No I/O."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clusterctl.common.config.inventory import Inventory
from clusterctl.node.gpus import gpu_health
from clusterctl.node.records import Card, GpuFacts

DISPLAY_MEMORY = 8 << 30  # a card with more is never taken for a display card


class Problem(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


@dataclass
class GpuChoice:
    gpus: int | list[int] | None  # the inventory's value, or a list where Ray would pick the wrong cards
    cards: list[Card] = field(default_factory=list)
    driver: int = 0  # the major version of NVIDIA's; 0 if no card is chosen
    refusal: Problem | None = None
    warnings: list[Problem] = field(default_factory=list)

    @property
    def capabilities(self) -> tuple[float, ...]:
        return tuple(sorted({card["capability"] for card in self.cards if card["capability"]}))

    @property
    def memory(self) -> int | None:
        """The memory of the smallest card."""
        return min((card["memory"] for card in self.cards if card["memory"]), default=None)


def wanted(inventory: Inventory, name: str) -> bool:
    node = inventory.nodes[name]
    return node.gpus not in (0, []) and not node.npus


def choose(inventory: Inventory, name: str, found: GpuFacts, built: bool) -> GpuChoice:
    """`built` says that the node's runtime is built from a preset."""
    declared = inventory.nodes[name].gpus
    key = f"nodes.{name}.gpus"
    if found["fault"] and not found["cards"]:
        cause = f"its NVIDIA driver does not work: {found['fault']}"
        return GpuChoice(declared, refusal=Problem(cause, f"{repair(found['fault_kind'])}, or set {key} = 0"))
    if not found["cards"]:
        return _without_cards(declared, key, found, built)
    visible = (inventory.env | inventory.nodes[name].env).get("CUDA_VISIBLE_DEVICES")
    cards = found["cards"] if visible is None else _named(found["cards"], visible)
    chosen = _chosen(cards, declared) if visible is None else cards[: count(declared)]
    choice = GpuChoice(declared, chosen, int(found["driver"].partition(".")[0]) if chosen else 0)
    if found["fault"]:
        _without_lost_card(choice, found, visible, name)
    elif split := [card for card in chosen if card["mig"]]:
        choice.refusal = _mig(split, f"leave it out of {key}")
    elif len(chosen) < len(cards) and visible is None and not isinstance(declared, list):
        if declared is None or len({(card["name"], card["mig"]) for card in cards}) > 1:
            choice.gpus = [card["index"] for card in chosen] or 0  # CUDA would put them in its own order
        if declared is None:
            choice.warnings = _left_out([card for card in cards if card not in chosen], key)
    return choice


def _without_lost_card(choice: GpuChoice, found: GpuFacts, visible: str | None, name: str) -> None:
    """CUDA skips a card that is off the bus, so the index of a later card would name another one."""
    reboot = repair(found["fault_kind"])
    in_place = {str(card["index"]) for at, card in enumerate(found["cards"]) if card["index"] == at}
    listed = map(str, choice.gpus) if isinstance(choice.gpus, list) else ["all"]
    words = list(listed) if visible is None else visible.replace(" ", "").split(",")
    exact = all(word in in_place or word.startswith("GPU-") for word in words)
    if exact and len(choice.cards) == len(words) and not any(card["mig"] for card in choice.cards):
        choice.warnings = [Problem(f"{found['fault']}, which may keep CUDA from the other cards too", reboot)]
        return
    uuids = ",".join(card["uuid"][:12] for card in choice.cards if not card["mig"])
    others = f'remove nodes.{name}.gpus and set nodes.{name}.env.CUDA_VISIBLE_DEVICES = "{uuids}"'
    otherwise = f"to try the other cards, {others}; or " * bool(uuids) + f"set nodes.{name}.gpus = 0"
    choice.refusal = Problem(found["fault"], f"{reboot}. Until then, {otherwise}")


def narrowed(choice: GpuChoice, limit: int) -> GpuChoice:
    cards = _chosen(choice.cards, limit)
    listed = isinstance(choice.gpus, list)
    return replace(choice, cards=cards, gpus=[card["index"] for card in cards] if listed else limit)


def count(devices: int | list[int] | None) -> int | None:
    return len(devices) if isinstance(devices, list) else devices


def _chosen(cards: list[Card], declared: int | list[int] | None) -> list[Card]:
    """A count takes the largest whole cards. With no count, MIG and display cards are left out."""
    if isinstance(declared, list):
        return [card for card in cards if card["index"] in declared]
    if declared is not None:
        best = sorted(cards, key=lambda card: (card["mig"], -card["memory"]))[:declared]
        return [card for card in cards if card in best]
    largest = max(card["memory"] for card in cards)
    small = [card for card in cards if 0 < card["memory"] <= DISPLAY_MEMORY and card["memory"] < largest / 2]
    return [card for card in cards if not card["mig"] and card not in small]


def _named(cards: list[Card], visible: str) -> list[Card]:
    """Returns the cards in CUDA_VISIBLE_DEVICES, which holds indices, UUID prefixes or MIG instances."""
    return [
        card
        for word in visible.replace(" ", "").split(",")
        for card in cards
        if word == str(card["index"])
        or (word.startswith("GPU-") and card["uuid"].startswith(word))
        or (word.startswith("MIG-") and card["mig"])
    ]


def _left_out(cards: list[Card], key: str) -> list[Problem]:
    found = []
    for card in [card for card in cards if not card["mig"]]:
        gpu = f"GPU {card['index']} ({card['name']}, {card['memory'] / 2**30:.0f} GiB)"
        cause = f"{gpu} is left out, as it is far smaller than the others"
        found.append(Problem(cause, f"list it in {key} to use it"))
    split = [card for card in cards if card["mig"]]
    return found + ([_mig(split, "go on without it: it is left out")] if split else [])


def _mig(cards: list[Card], otherwise: str) -> Problem:
    indices = ",".join(dict.fromkeys(str(card["index"]) for card in cards))
    cause = f"GPU {indices} is split by MIG, which clusterctl does not support"
    return Problem(cause, f"have root run `nvidia-smi -i {indices} -mig 0`, or {otherwise}")


def _without_cards(declared: int | list[int] | None, key: str, found: GpuFacts, built: bool) -> GpuChoice:
    """Refuses declared GPUs only for a preset. With their own runtime, users may try them."""
    if found["on_bus"]:
        gpus = declared
        cause = "it has an NVIDIA GPU, but no nvidia-smi on its PATH"
        problem = Problem(cause, f"install NVIDIA's driver, or set {key} = 0")
    elif found["amd"]:
        gpus = declared or 0  # Ray would count them
        cause = "its GPUs are AMD's, which clusterctl does not support"
        problem = Problem(cause, f"set {key} = 0 to use its CPUs alone")
    else:
        return GpuChoice(declared)
    return GpuChoice(gpus, refusal=problem) if declared and built else GpuChoice(gpus, warnings=[problem])


def repair(fault_kind: str) -> str:
    """Returns the advice for the `kind` of a gpu_health.DriverFailure."""
    if fault_kind == gpu_health.VERSION_MISMATCH:
        return "reboot the node, which still runs the kernel module from before an upgrade"
    if fault_kind == gpu_health.UNRESPONSIVE:
        return "look for Xid errors in `dmesg` and reboot the node"
    return "install or load the driver until `nvidia-smi` works there"
