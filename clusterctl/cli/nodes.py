"""The verbs that prepare nodes, run commands on them, and describe them to Kubernetes."""

from collections.abc import Callable
from typing import Any

import click

from clusterctl.cli.verb import Call, verb
from clusterctl.errors import BadInput


def _on_some_nodes(function: Callable[..., int]) -> Callable[..., int]:
    nodes = click.option("--nodes", multiple=True, metavar="NAME,...", help="Only these; gpu* is a pattern.")
    labels = click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="Only those with it.")
    return nodes(labels(function))


@verb
@click.argument("playbook", required=False)
@click.option("--check", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="A variable of the playbook.")
@_on_some_nodes
def play(call: Call, playbook: str | None, check: bool, settings: list[str], **which: list[str]) -> int:
    """Prepare nodes by a playbook: a file, or a shipped one. Without one, list those."""
    from clusterctl.control import console
    from clusterctl.control.playbook import play

    if playbook is None:
        call.report({"playbooks": play.descriptions()})
        console.table(["playbook", "does"], [[*row] for row in play.descriptions().items()])
        return 0
    result = call.cluster.play(playbook, settings, check=check, **which)
    call.report(result)
    return 1 if result["failed"] else 0


@verb
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@_on_some_nodes
@click.option("--stream", is_flag=True, help="Print lines as they come, without folding.")
@click.option("--runtime", "in_runtime", is_flag=True, help="Inside the runtime, so python is Ray's.")
@click.option("--sudo", is_flag=True, help="As root.")
@click.option(
    "--timeout", "seconds", default=3600.0, type=click.FloatRange(0), metavar="SECONDS", help="[3600]"
)
def exec_(call: Call, nodes: list[str], labels: list[str], **how: Any) -> int:
    """Run a command on the nodes. One quoted word is a shell line."""
    from clusterctl.control.playbook import choice, execute

    one_node = len(choice.chosen(call.inventory, nodes, labels)) == 1
    how["stream"] |= one_node and not call.as_json  # there are no equal lines to group
    replies = call.cluster.execute(execute.ExecRequest(**how), nodes, labels)
    call.report({"nodes": replies})
    execute.show(replies, with_output=not how["stream"] and not call.as_json)
    return 0 if all(reply.status == 0 for reply in replies) else 1


@verb
@click.argument("form", type=click.Choice(["kuberay"]))
@click.argument("job", required=False)
@click.option("--image", metavar="NAME", help="Default: the inventory's [runtime] image.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a key of the job.")
def export(call: Call, form: str, job: str | None, image: str | None, settings: list[str]) -> None:
    """Print the inventory, and a job, as manifests for Kubernetes."""
    from clusterctl.common.config.sources import user_path
    from clusterctl.control.convert import kuberay
    from clusterctl.control.jobs import run_sources
    from clusterctl.control.submit import submit

    loaded = submit.read(user_path(job), settings) if job else None
    for key, text in run_sources.named(loaded.job).items() if loaded else ():
        raise BadInput(f'{job}: {key} is "{text}", but an exported cluster has no runs; write node:/path')
    manifests = kuberay.export(call.inventory, image, loaded)
    call.report({"apiVersion": "v1", "kind": "List", "items": manifests})
    if not call.as_json:
        print(kuberay.as_yaml(manifests), end="")


VERBS = [play, exec_, export]
