"""The verbs of stage 1."""

import time
from pathlib import Path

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
    job = call.inventory.path.with_name("ppo.toml")
    console.say(
        f"Cluster {status.cluster} is up ({took:.1f} s). Next: {call.hint('submit', str(job))}", "green"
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
    from clusterctl import console
    from clusterctl.cli import show
    from clusterctl.cluster.bundle import write
    from clusterctl.cluster.doctor import doctor
    from clusterctl.cluster.site import Site

    site = Site.connect(call.inventory, call.fleet)
    report = doctor(site, timeout if collective else None)
    call.report(report)
    show.findings(report)
    if bundle:
        write(bundle, site, report)
        console.say(f"Wrote {bundle}. It holds host names and addresses, and no token or variable's value")
    return int(report.failed)


@verb
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@click.option("--name", default="lab", show_default=True, help="The cluster's name.")
@click.option("--user", help="The SSH user.")
@click.option("--key", type=click.Path(exists=True, dir_okay=False, resolve_path=True), help="The SSH key.")
@click.option("--jump", metavar="HOST", help="A jump host.")
def init(call: Call, hosts: tuple[str, ...], name: str, **ssh: str | None) -> None:
    """Write an inventory and a starter job.

    A HOST is a name, user@name:port, a range such as 'gpu[01-04]', or an MPI or DeepSpeed hostfile.
    """
    from clusterctl import console
    from clusterctl.cluster.init import init
    from clusterctl.config.sources import user_path

    given = {key: value for key, value in ssh.items() if value}
    written = [
        str(path) for path in init(user_path(call.inventory_path), list(hosts), name, given, call.fleet)
    ]
    call.report({"written": written})
    console.say(f"Wrote {', '.join(written)}. Next: {call.hint('up')}", "green")


VERBS = [init, up, status, down, doctor]
