"""The verbs of stage 1."""

import time

import click

from clusterctl.cli.verb import Call, verb


@verb
@click.option(
    "--timeout", default=300.0, type=click.FloatRange(0), metavar="SECONDS", help="For nodes to join [300]."
)
def up(call: Call, timeout: float) -> None:
    """Make the cluster match the inventory."""
    from clusterctl import console
    from clusterctl.cli import show
    from clusterctl.cluster.up import Incomplete, up

    began = time.monotonic()
    try:
        status = up(call.inventory, call.fleet, timeout)
    except Incomplete as error:
        call.report(vars(error.status) | {"error": str(error)})
        raise
    call.report(status)
    show.status(status)
    took = time.monotonic() - began
    console.say(
        f"Cluster {status.cluster} is up ({took:.1f} s). Next: {call.hint('submit', 'ppo.toml')}", "green"
    )


@verb
def status(call: Call) -> int:
    """Show nodes and jobs. Exit 1 unless all are alive."""
    from clusterctl.cli import show
    from clusterctl.cluster.status import status

    found = status(call.inventory, call.fleet)
    call.report(found)
    show.status(found)
    return 0 if found.whole else 1


@verb
@click.option("--force", is_flag=True, help="Even while jobs run or wait.")
def down(call: Call, force: bool) -> None:
    """Stop this cluster, and keep its run folders."""
    from clusterctl.cluster.down import down

    call.report(down(call.inventory, call.fleet, force))
    call.fleet.log_out()


VERBS = [up, status, down]
