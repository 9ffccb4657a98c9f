"""The verbs that start, check and stop the cluster."""

import time
from pathlib import Path

import click

from clusterctl.cli.verb import Call, verb


@verb
@click.option(
    "--timeout", default=300.0, type=click.FloatRange(0), metavar="SECONDS", help="For nodes to join [300]."
)
@click.option("--force", is_flag=True, help="Also stop others' nodes, and those of an unreachable head.")
def up(call: Call, timeout: float, force: bool) -> None:
    """Make the cluster match the inventory."""
    from clusterctl.cli.views import tables
    from clusterctl.control import console
    from clusterctl.control.cluster.up import Incomplete

    began = time.monotonic()
    try:
        status = call.cluster.up(timeout, force)
    except Incomplete as error:
        call.report(vars(error.status) | {"error": str(error)})
        raise
    call.report(status)
    tables.status(status)
    submit = call.hint("submit", str(call.inventory.path.with_name("ppo.toml")))
    console.say(f"Cluster {status.cluster} is up ({time.monotonic() - began:.1f} s). Next: {submit}", "green")


@verb
def status(call: Call) -> int:
    """Show nodes and jobs. Exit 1 unless all are alive."""
    from clusterctl.cli.views import tables

    found = call.cluster.status()
    call.report(found)
    tables.status(found)
    return 0 if found.whole else 1


@verb
@click.option("--force", is_flag=True, help="Even while jobs run or wait, whoever's they are.")
def down(call: Call, force: bool) -> None:
    """Stop this cluster, and keep its run folders."""
    call.report(call.cluster.down(force))


@verb
@click.option("--collective", is_flag=True, help="Also run a real all-reduce over all nodes.")
@click.option(
    "--timeout", default=120.0, type=click.FloatRange(1), metavar="SECONDS", help="For the all-reduce [120]."
)
@click.option(
    "--bundle", type=click.Path(path_type=Path), metavar="FILE", help="Write a zip for a bug report."
)
def doctor(call: Call, collective: bool, timeout: float, bundle: Path | None) -> int:
    """Check every node and link. Exit 1 if one fails."""
    from clusterctl.cli.views import tables
    from clusterctl.control import console

    report = call.cluster.doctor(collective, timeout, bundle)
    call.report(report)
    tables.findings(report)
    if bundle:
        console.say(f"Wrote {bundle}. It holds host names and addresses, and no token or variable's value")
    return int(report.failed)


@verb
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@click.option("--name", help="The cluster's name [lab].")
@click.option("--user", help="The SSH user.")
@click.option("--key", type=click.Path(exists=True, dir_okay=False, resolve_path=True), help="The SSH key.")
@click.option("--jump", metavar="HOST", help="A jump host.")
@click.option(
    "--python", metavar="PATH", help="A Python 3.8 or later on the nodes, if none is on their PATH."
)
def init(call: Call, hosts: tuple[str, ...], name: str | None, **ssh: str | None) -> None:
    """Write an inventory and a starter job, or add nodes.

    A HOST is a name, user@name:port, a range such as 'gpu[01-04]', or a file: an MPI or DeepSpeed
    hostfile, an Ansible inventory, or the YAML of `ray up`.
    """
    from clusterctl.common.config.sources import user_path
    from clusterctl.control import console
    from clusterctl.control.cluster.init import init

    given = {key: value for key, value in ssh.items() if value}
    written = list(map(str, init(user_path(call.inventory_path), list(hosts), name, given, call.fleet)))
    call.report({"written": written})
    console.say(f"Wrote {', '.join(written)}. Next: {call.hint('up')}", "green")


VERBS = [init, up, status, down, doctor]
