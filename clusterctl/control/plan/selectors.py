"""Finds the cards, or on CPUs the nodes, that a selector of `[placement.on]` means."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from clusterctl.common.config.inventory import NODE_LABEL
from clusterctl.control.engines import sites
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.errors import BadInput
from clusterctl.runner.queue import seating

MODEL_KEY = "gpu"  # as in gpu=A100
_NO_MODELS = (
    "the GPUs' models are not known, so give gpu_models in the inventory, or plan on the live cluster"
)


class Cards:
    """A set of GPUs, in which those of one node and model go together. On CPUs, a set of nodes."""

    def __init__(self, members: Sequence[tuple[Capacity, Gpu]]) -> None:
        self.members = [*members]

    @classmethod
    def all_of(cls, nodes: Sequence[Capacity], on_gpus: bool) -> "Cards":
        if on_gpus:
            return cls([(node, card) for node in nodes for card in node.gpu_cards])
        return cls([(node, Gpu()) for node in nodes if node.cpus >= 1])

    def __len__(self) -> int:
        return len(self.members)

    def __sub__(self, other: "Cards") -> "Cards":
        taken = {(node.site, card.model) for node, card in other.members}
        return self.where(lambda node, card: (node.site, card.model) not in taken)

    def __or__(self, other: "Cards") -> "Cards":
        return Cards([*self.members, *(other - self).members])

    def __str__(self) -> str:
        return sites.describe([node.within(self.sites) for node in self._nodes])

    @property
    def node_names(self) -> str:
        return ", ".join(node.name for node in self._nodes)

    def where(self, test: Callable[[Capacity, Gpu], bool]) -> "Cards":
        return Cards([member for member in self.members if test(*member)])

    @property
    def gpus(self) -> list[Gpu]:
        return [card for _, card in self.members]

    @property
    def sites(self) -> list[str]:
        found = []
        for node in self._nodes:
            models = dict.fromkeys(card.model for home, card in self.members if home is node)
            is_whole = models.keys() == {""} or models.keys() >= {card.model for card in node.gpu_cards}
            found += (
                [node.site] if is_whole else [seating.model_on_node(node.site, model) for model in models]
            )
        return [*dict.fromkeys(found)]

    @property
    def _nodes(self) -> list[Capacity]:
        return [*{id(node): node for node, _ in self.members}.values()]


def select(key: str, selector: Sequence[str], capacity: ClusterCapacity, on_gpus: bool) -> Cards:
    """Returns the cards that match one of the names and patterns, and a value of each label's key."""
    everything = Cards.all_of(capacity.nodes, on_gpus)
    terms = [term.strip() for given in selector for term in given.split(",")]
    patterns = [term for term in terms if "=" not in term]
    labels = dict[str, list[str]]()
    for name, value in (term.split("=", 1) for term in terms if "=" in term):
        labels.setdefault(name.strip(), []).append(value.strip())
    named = Cards([]) if patterns else everything
    for pattern in patterns:
        named |= _named(key, pattern, everything, capacity)
    for name, values in labels.items():
        for value in values:
            _check_label(key, name, value, capacity)
    found = named.where(
        lambda node, card: all(_has(node.labels, card, name, values) for name, values in labels.items())
    )
    if not found:
        raise BadInput(f"{key} is {_shown(selector)}, {_why_none(capacity, on_gpus)}")
    return found


def _named(key: str, pattern: str, cards: Cards, capacity: ClusterCapacity) -> Cards:
    """A pattern is of nodes' names; if it matches none, of GPUs' models. NODE:MODEL is of both."""
    names = dict.fromkeys([*(node.name for node in capacity.nodes), *capacity.inventory.nodes])
    of_nodes, _, of_models = pattern.partition(":")
    if not any(fnmatchcase(name, of_nodes) for name in names):
        of_nodes = "*"
        of_models = pattern
    if (of_models or not pattern) and not any(is_model(model, of_models) for model in _models(capacity)):
        raise BadInput(
            f'{key}: "{pattern}" matches no node and no GPU model; the nodes are {", ".join(names)}'
            + _the_models(capacity)
        )
    return cards.where(
        lambda node, card: (
            fnmatchcase(node.name, of_nodes) and (not of_models or is_model(card.model, of_models))
        )
    )


def is_model(model: str, pattern: str) -> bool:
    """Whether the pattern matches whole words of the model's name, in any case: A100, "rtx 4090", "H*"."""

    def words(text: str) -> str:
        return re.sub(r"[-_ ]+(?![^\[]*\])", " ", text.lower())

    return bool(model and pattern) and fnmatchcase(f" {words(model)} ", f"* {words(pattern)} *")


def _has(labels: dict[str, str], card: Gpu, name: str, values: Collection[str]) -> bool:
    by_model = name == MODEL_KEY and any(is_model(card.model, value) for value in values)
    return by_model or labels.get(name) in values


def _check_label(key: str, name: str, value: str, capacity: ClusterCapacity) -> None:
    tables = [node.labels for node in capacity.nodes] + [
        node.labels for node in capacity.inventory.nodes.values()
    ]
    if any(labels.get(name) == value for labels in tables):
        return
    if name == MODEL_KEY and any(is_model(model, value) for model in _models(capacity)):
        return
    own = sorted(
        {
            f"{k}={v}"
            for labels in tables
            for k, v in labels.items()
            if not k.startswith(("ray.io/", NODE_LABEL))
        }
    )
    known = f"the labels are {', '.join(own)}" if own else "no node has a label; give labels in the inventory"
    raise BadInput(
        f'{key}: "{name}={value}" matches nothing; {known}' + _the_models(capacity) * (name == MODEL_KEY)
    )


def _models(capacity: ClusterCapacity) -> list[str]:
    """Those of a node that is down count, if the inventory has them."""
    live = {node.name for node in capacity.nodes}
    away = [
        one.name
        for name, node in capacity.inventory.nodes.items()
        if name not in live
        for one in node.gpu_models
    ]
    return [
        *filter(
            None, dict.fromkeys([card.model for node in capacity.nodes for card in node.gpu_cards] + away)
        )
    ]


def _the_models(capacity: ClusterCapacity) -> str:
    models = _models(capacity)
    if models:
        return f", and the models are {', '.join(models)}"
    return f", and {_NO_MODELS}" * any(node.gpus for node in capacity.nodes)


def _why_none(capacity: ClusterCapacity, on_gpus: bool) -> str:
    away = [name for name in capacity.inventory.nodes if name not in {node.name for node in capacity.nodes}]
    has = f"the cluster has {sites.describe(capacity.nodes)}" + f"; not alive: {', '.join(away)}" * bool(away)
    if on_gpus:
        return f'which leaves no GPU ({has}); name others, or set placement.device = "cpu"'
    return f"which leaves no node for a job on CPUs ({has}); name other nodes or labels"


def _shown(selector: Sequence[str]) -> str:
    return "[" + ", ".join(f'"{term}"' for term in selector) + "]"
