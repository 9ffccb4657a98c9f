"""The verbs that prepare nodes, run commands on them, and describe them to Kubernetes."""

from collections.abc import Callable
from typing import Any

import click

from clusterctl.cli.verb import Call, job_settings_option, verb
from clusterctl.errors import BadInput


def _on_some_nodes(function: Callable[..., int]) -> Callable[..., int]:
    """Adds the options --nodes and --label, which choose nodes, to a verb."""
    nodes = click.option(
        "--nodes",
        multiple=True,
        metavar="NAME,...",
        help="Use only the nodes with these names or patterns, such as 'gpu*'. Default: all nodes.",
    )
    labels = click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="KEY=VALUE",
        help="Use only the nodes that have this label. Can be repeated.",
    )
    return nodes(labels(function))


@verb
@click.argument("playbook", required=False)
@click.option("--check", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a variable of the playbook. Can be repeated.",
)
@_on_some_nodes
def play(call: Call, playbook: str | None, check: bool, settings: list[str], **node_choice: list[str]) -> int:
    """Prepare the nodes by running a playbook.

    PLAYBOOK is a file, or the name of a playbook that ships with clusterctl. Without PLAYBOOK, the shipped
    playbooks are listed.
    """
    from clusterctl.control import console
    from clusterctl.control.playbook import play

    if playbook is None:
        call.report({"playbooks": play.descriptions()})
        console.table(["playbook", "does"], [[*row] for row in play.descriptions().items()])
        return 0

    result = call.cluster.play(playbook, settings, check=check, **node_choice)
    call.report(result)
    return 1 if result["failed"] else 0


@verb
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@_on_some_nodes
@click.option(
    "--stream",
    is_flag=True,
    help="Print each line as it arrives, instead of grouping the nodes that have the same output.",
)
@click.option(
    "--runtime",
    "in_runtime",
    is_flag=True,
    help="Run the command in the node's runtime, so that `python` is the Python that runs Ray.",
)
@click.option("--sudo", is_flag=True, help="Run the command as root.")
@click.option(
    "--timeout",
    "seconds",
    default=3600.0,
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long the command may run on each node. Default: 3600.",
)
def exec_(call: Call, nodes: list[str], labels: list[str], **options: Any) -> int:
    """Run a command on the nodes, in parallel.

    A COMMAND that is one quoted word is run as a shell command line. Several words are a program and its
    arguments. The exit status is 1 unless the command succeeds on every node.
    """
    from clusterctl.control.playbook import choice, execute

    one_node = len(choice.chosen(call.inventory, nodes, labels)) == 1
    if one_node and not call.as_json:
        options["stream"] = True  # a single node's output cannot be grouped with any other

    request = execute.ExecRequest(**options)
    replies = call.cluster.execute(request, nodes, labels)
    call.report({"nodes": replies})
    execute.show(replies, with_output=not request.stream and not call.as_json)
    return 0 if all(reply.status == 0 for reply in replies) else 1


@verb
@click.argument("form", type=click.Choice(["kuberay"]))
@click.argument("job", required=False)
@click.option(
    "--image",
    metavar="NAME",
    help="The container image of the pods. Default: `image` in the inventory's [runtime] table.",
)
@job_settings_option
def export(call: Call, form: str, job: str | None, image: str | None, settings: list[str]) -> None:
    """Print the inventory and an optional job as KubeRay manifests."""
    from clusterctl.common.config.sources import user_path
    from clusterctl.control.convert import kuberay
    from clusterctl.control.jobs import run_sources
    from clusterctl.control.submit import submit

    loaded = submit.read(user_path(job), settings) if job else None
    if loaded:
        for key, text in run_sources.named(loaded.job).items():
            raise BadInput(f'{job}: {key} is "{text}", but an exported cluster has no runs; write node:/path')

    manifests = kuberay.export(call.inventory, image, loaded)
    call.report({"apiVersion": "v1", "kind": "List", "items": manifests})
    if not call.as_json:
        print(kuberay.as_yaml(manifests), end="")


VERBS = [play, exec_, export]
