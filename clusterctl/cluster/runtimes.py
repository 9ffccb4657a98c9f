"""Which Python each node runs Ray with."""

import sys
from importlib.util import find_spec
from typing import Any

from clusterctl.cluster.site import Site
from clusterctl.config.inventory import LOCAL, Inventory
from clusterctl.errors import BadInput


def locate(site: Site) -> dict[str, dict[str, Any]]:
    """Each node's runtime, whether or not it is there yet. Changes nothing."""
    return {name: _existing(site.inventory, name) for name in site.hosts}


def provide(site: Site) -> dict[str, dict[str, Any]]:
    """Each node's runtime, ready for use."""
    return locate(site)


def _existing(inventory: Inventory, name: str) -> dict[str, Any]:
    """The arguments of node/runtime.py's `resolve`."""
    node, runtime = inventory.nodes[name], inventory.runtime
    own = node if node.python or node.activate else runtime
    python = own.python
    if not python and not own.activate:
        if inventory.login(name).host != LOCAL or not find_spec("ray"):
            raise BadInput(
                f"{inventory.path}: set [runtime] python to an interpreter on the nodes that has Ray"
            )
        python = sys.executable
    return {"python": python, "activate": node.activate or runtime.activate, "env": inventory.env | node.env}
