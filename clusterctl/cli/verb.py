"""What all verbs (subcommands) share: the inventory, the SSH sessions to the nodes, and `--json`."""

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

# The option --set of the verbs that read a job file.
job_settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the job file, such as train.lr=1e-6. Can be repeated.",
)


class Call:
    """The context of one command line, which each verb gets as its first argument.

    The inventory is read, and the cluster is contacted, only when a verb first asks for them.
    """

    def __init__(self, inventory_path: str, as_json: bool) -> None:
        self.inventory_path = inventory_path
        self.as_json = as_json
        self._reported = False

    @functools.cached_property
    def inventory(self) -> Inventory:
        """The inventory that -i or CLUSTERCTL_INVENTORY names, or else the nearest inventory.toml."""
        from clusterctl.common.config.inventory import load_inventory
        from clusterctl.common.config.nearest import nearest_inventory

        named = _inventory_source() is not click.core.ParameterSource.DEFAULT
        return load_inventory(self.inventory_path if named else nearest_inventory())

    @functools.cached_property
    def fleet(self) -> Fleet:
        """The SSH sessions to the nodes, which are closed when the command ends."""
        from clusterctl.control.ssh.fleet import Fleet

        return click.get_current_context().with_resource(Fleet())

    @functools.cached_property
    def cluster(self) -> Cluster:
        from clusterctl.api import Cluster

        return Cluster(self.inventory, self.fleet)

    @functools.cached_property
    def target(self) -> Target:
        """The connection to Ray's API and the run folders, made once for the whole command."""
        return self.cluster.target()

    def hint(self, *words: str) -> str:
        """Returns a clusterctl command for the user to paste, with the current command's -i option."""
        import shlex

        command = ["clusterctl", *words]
        if _inventory_source() is click.core.ParameterSource.COMMANDLINE:
            command += ["-i", self.inventory_path]
        return shlex.join(command)

    def say_detached(self, run_id: str) -> None:
        """Tells the user, after Ctrl-C, how to follow or stop a run that goes on."""
        from clusterctl.control import console

        follow = self.hint("logs", run_id, "-f")
        stop = self.hint("stop", run_id)
        console.say(f"Detached. Follow: {follow}   Stop: {stop}")

    def report(self, document: Any) -> None:
        """With --json, prints `document` as JSON. Later calls print nothing: stdout holds one document."""
        import dataclasses
        import json

        if self.as_json and not self._reported:
            self._reported = True
            print(json.dumps(document, indent=2, default=dataclasses.asdict))


def _inventory_source() -> click.core.ParameterSource | None:
    """Returns where the value of -i came from: the command line, the environment or the default."""
    context = click.get_current_context(silent=True)
    return context.get_parameter_source("inventory") if context else None


def verb(function: Callable[..., int | None]) -> click.Command:
    """Turns a function into a click command with the options -i and --json.

    The function takes a `Call` and its own options, and returns its exit status, or None for success.
    """

    @click.command(function.__name__.rstrip("_"))
    @click.option(
        "-i",
        "--inventory",
        default="inventory.toml",
        envvar="CLUSTERCTL_INVENTORY",
        type=click.Path(),
        metavar="FILE",
        help="The inventory file. Default: $CLUSTERCTL_INVENTORY, or else inventory.toml in the current "
        "folder or a folder above.",
    )
    @click.option(
        "--json",
        "as_json",
        is_flag=True,
        help="Print the result on stdout as one JSON document, and all other text on stderr.",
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
