"""Selects nodes of the inventory by name pattern and by label."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from clusterctl.common.config.inventory import Inventory
from clusterctl.errors import BadInput


def matching(
    inventory: Inventory, patterns: Sequence[str], labels: Mapping[str, str], place: str
) -> list[str]:
    """Returns the managed nodes that match one of the patterns, such as gpu*, and have all the labels."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in inventory.nodes):
            raise BadInput(f'{place}: "{pattern}" matches no node; there are {", ".join(inventory.nodes)}')

    names = []
    for name in inventory.managed:
        matches_name = not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
        has_labels = labels.items() <= inventory.nodes[name].labels.items()
        if matches_name and has_labels:
            names.append(name)
    return names


def chosen(inventory: Inventory, nodes: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Returns the nodes that the options --nodes and --label select."""
    wanted_labels = {}
    for label in labels:
        if "=" not in label:
            raise BadInput(f"--label {label}: write it as KEY=VALUE, like --label rack=a")
        key, value = label.split("=", 1)
        wanted_labels[key] = value

    patterns = []
    for option in nodes:
        patterns += [pattern.strip() for pattern in option.split(",")]

    names = matching(inventory, patterns, wanted_labels, "--nodes")
    if not names:
        raise BadInput(
            f"{inventory.path}: no node is left to work on; check --nodes and --label. "
            "clusterctl never logs in to prestarted nodes, or to a cluster that it knows by address"
        )
    return names
