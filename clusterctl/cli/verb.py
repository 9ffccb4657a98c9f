"""What every verb shares: the inventory, the sessions to the nodes, and `--json`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from clusterctl.errors import Error

if TYPE_CHECKING:
    from clusterctl.api import Cluster
    from clusterctl.common.config.inventory import Inventory
    from clusterctl.control.runs.target import Target
    from clusterctl.control.ssh.fleet import Fleet


class Call:
    """The context of one command, which each verb gets as its first argument."""

    def __init__(self, inventory_path: str, as_json: bool) -> None:
        self.inventory_path = inventory_path
        self.as_json = as_json
        self._reported = False

    @functools.cached_property
    def inventory(self) -> Inventory:
        from clusterctl.common.config.inventory import load_inventory
        from clusterctl.common.config.nearest import nearest_inventory

        named = _inventory_source() is not click.core.ParameterSource.DEFAULT
        return load_inventory(self.inventory_path if named else nearest_inventory())

    @functools.cached_property
    def fleet(self) -> Fleet:
        from clusterctl.control.ssh.fleet import Fleet

        return click.get_current_context().with_resource(Fleet())

    @functools.cached_property
    def cluster(self) -> Cluster:
        from clusterctl.api import Cluster

        return Cluster(self.inventory, self.fleet)

    @functools.cached_property
    def target(self) -> Target:
        return self.cluster.target()

    def hint(self, *words: str) -> str:
        """Returns a clusterctl command for the user to paste, with the same -i as this one."""
        import shlex

        given = _inventory_source() is click.core.ParameterSource.COMMANDLINE
        return shlex.join(["clusterctl", *words, *(["-i", self.inventory_path] if given else [])])

    def report(self, document: Any) -> None:
        """With --json, print the one document that stdout may hold."""
        import dataclasses
        import json

        if self.as_json and not self._reported:
            self._reported = True
            print(json.dumps(document, indent=2, default=dataclasses.asdict))


def _inventory_source() -> click.core.ParameterSource | None:
    context = click.get_current_context(silent=True)
    return context.get_parameter_source("inventory") if context else None


def verb(function: Callable[..., int | None]) -> click.Command:
    """Make a command of `function`, which returns its exit status or None."""

    @click.command(function.__name__.rstrip("_"))
    @click.option(
        "-i",
        "--inventory",
        default="inventory.toml",
        envvar="CLUSTERCTL_INVENTORY",
        type=click.Path(),
        metavar="FILE",
        help="Default: CLUSTERCTL_INVENTORY, or inventory.toml here or in a folder above.",
    )
    @click.option(
        "--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else, on stdout."
    )
    @functools.wraps(function)
    def command(inventory: str, as_json: bool, **options: Any) -> None:
        from clusterctl.control import console

        call = Call(inventory, as_json)
        if as_json:
            console.reserve_stdout()
        try:
            sys.exit(function(call, **options))
        except Error as error:
            call.report({"error": str(error)})
            raise

    return command
