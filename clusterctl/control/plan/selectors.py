"""Finds the GPUs that a selector of `[placement.on]` matches. For a job on CPUs, it finds the nodes."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from clusterctl.common.config.inventory import NODE_LABEL
from clusterctl.control.engines import locations
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.errors import BadInput
from clusterctl.runner.queue import seating

MODEL_KEY = "gpu"  # as in gpu=A100
_NO_MODELS = (
    "the GPUs' models are not known, so give gpu_models in the inventory, or plan on the live cluster"
)


class GpuSet:
    """A set of GPUs, each with its node. For a job on CPUs, it is a set of nodes.

    GPUs of the same model on the same node are always added or removed together.
    """

    def __init__(self, members: Sequence[tuple[Capacity, Gpu]]) -> None:
        self.members = [*members]

    @classmethod
    def all_of(cls, nodes: Sequence[Capacity], on_gpus: bool) -> "GpuSet":
        """Returns the set of all GPUs of the nodes or, without `on_gpus`, of all nodes that have a CPU."""
        if on_gpus:
            return cls([(node, gpu) for node in nodes for gpu in node.gpu_list])
        return cls([(node, Gpu()) for node in nodes if node.cpus >= 1])

    def __len__(self) -> int:
        return len(self.members)

    def __sub__(self, other: "GpuSet") -> "GpuSet":
        taken = {(node.location, gpu.model) for node, gpu in other.members}
        return self.where(lambda node, gpu: (node.location, gpu.model) not in taken)

    def __or__(self, other: "GpuSet") -> "GpuSet":
        return GpuSet([*self.members, *(other - self).members])

    def __str__(self) -> str:
        return locations.describe([node.within(self.locations) for node in self._nodes])

    @property
    def node_names(self) -> str:
        return ", ".join(node.name for node in self._nodes)

    def where(self, test: Callable[[Capacity, Gpu], bool]) -> "GpuSet":
        """Returns the subset for which `test(node, gpu)` is true."""
        return GpuSet([member for member in self.members if test(*member)])

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for _, gpu in self.members]

    @property
    def locations(self) -> list[str]:
        """The set as entries of `[placement.on]`: NODE for a whole node, and otherwise NODE:MODEL."""
        found = []
        for node in self._nodes:
            models = dict.fromkeys(gpu.model for home, gpu in self.members if home is node)
            is_whole = models.keys() == {""} or models.keys() >= {gpu.model for gpu in node.gpu_list}
            if is_whole:
                found.append(node.location)
            else:
                found += [seating.model_on_node(node.location, model) for model in models]
        return list(dict.fromkeys(found))

    @property
    def _nodes(self) -> list[Capacity]:
        return [*{id(node): node for node, _ in self.members}.values()]


def select(key: str, selector: Sequence[str], capacity: ClusterCapacity, on_gpus: bool) -> GpuSet:
    """Returns the GPUs that a `[placement.on]` selector matches, and raises BadInput if there are none.

    A GPU must match one of the name patterns, if there are any, and one of the values given for each label.
    """
    everything = GpuSet.all_of(capacity.nodes, on_gpus)
    terms = [term.strip() for given in selector for term in given.split(",")]
    patterns = [term for term in terms if "=" not in term]
    labels: dict[str, list[str]] = {}
    for term in terms:
        if "=" in term:
            name, value = term.split("=", 1)
            labels.setdefault(name.strip(), []).append(value.strip())
    named = GpuSet([]) if patterns else everything
    for pattern in patterns:
        named |= _named(key, pattern, everything, capacity)
    for name, values in labels.items():
        for value in values:
            _check_label(key, name, value, capacity)
    found = named.where(
        lambda node, gpu: all(_has(node.labels, gpu, name, values) for name, values in labels.items())
    )
    if not found:
        raise BadInput(f"{key} is {_shown(selector)}, {_why_none(capacity, on_gpus)}")
    return found


def _named(key: str, pattern: str, gpus: GpuSet, capacity: ClusterCapacity) -> GpuSet:
    """Returns the GPUs that one name pattern matches.

    The pattern is tried on node names first, and on GPU models if no node matches. NODE:MODEL matches both.
    """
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
    return gpus.where(
        lambda node, gpu: (
            fnmatchcase(node.name, of_nodes) and (not of_models or is_model(gpu.model, of_models))
        )
    )


def is_model(model: str, pattern: str) -> bool:
    """Whether the pattern matches whole words of the model's name, in any case: A100, "rtx 4090", "H*"."""

    def words(text: str) -> str:
        return re.sub(r"[-_ ]+(?![^\[]*\])", " ", text.lower())

    return bool(model and pattern) and fnmatchcase(f" {words(model)} ", f"* {words(pattern)} *")


def _has(labels: dict[str, str], gpu: Gpu, name: str, values: Collection[str]) -> bool:
    """Whether a node's label `name` has one of the values. The label `gpu` also matches the GPU's model."""
    by_model = name == MODEL_KEY and any(is_model(gpu.model, value) for value in values)
    return by_model or labels.get(name) in values


def _check_label(key: str, name: str, value: str, capacity: ClusterCapacity) -> None:
    """Raises BadInput if the term `name=value` of a selector matches no node's label and no GPU model."""
    tables = [node.labels for node in capacity.nodes]
    tables += [node.labels for node in capacity.inventory.nodes.values()]
    if any(labels.get(name) == value for labels in tables):
        return
    if name == MODEL_KEY and any(is_model(model, value) for model in _models(capacity)):
        return

    own = set()
    for labels in tables:
        for label, label_value in labels.items():
            if not label.startswith(("ray.io/", NODE_LABEL)):
                own.add(f"{label}={label_value}")
    known = "no node has a label; give labels in the inventory"
    if own:
        known = f"the labels are {', '.join(sorted(own))}"
    if name == MODEL_KEY:
        known += _the_models(capacity)
    raise BadInput(f'{key}: "{name}={value}" matches nothing; {known}')


def _models(capacity: ClusterCapacity) -> list[str]:
    """Returns the cluster's GPU models, including those that the inventory lists for nodes that are down."""
    models = []
    for node in capacity.nodes:
        models += [gpu.model for gpu in node.gpu_list]

    alive = {node.name for node in capacity.nodes}
    for name, entry in capacity.inventory.nodes.items():
        if name not in alive:
            models += [model.name for model in entry.gpu_models]
    return [model for model in dict.fromkeys(models) if model]


def _the_models(capacity: ClusterCapacity) -> str:
    """Returns the end of an error message, which lists the cluster's GPU models."""
    models = _models(capacity)
    if models:
        return f", and the models are {', '.join(models)}"
    if any(node.gpus for node in capacity.nodes):
        return f", and {_NO_MODELS}"
    return ""


def _why_none(capacity: ClusterCapacity, on_gpus: bool) -> str:
    """Returns the end of the error message for a selector that leaves nothing to run on."""
    alive = {node.name for node in capacity.nodes}
    down = [name for name in capacity.inventory.nodes if name not in alive]
    has = f"the cluster has {locations.describe(capacity.nodes)}"
    if down:
        has += f"; not alive: {', '.join(down)}"

    if on_gpus:
        return f'which leaves no GPU ({has}); name others, or set placement.device = "cpu"'
    return f"which leaves no node for a job on CPUs ({has}); name other nodes or labels"


def _shown(selector: Sequence[str]) -> str:
    return "[" + ", ".join(f'"{term}"' for term in selector) + "]"
