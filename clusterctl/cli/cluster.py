"""The verbs that start, check and stop the cluster."""

import time
from pathlib import Path

import click

from clusterctl.cli.verb import Call, verb


@verb
@click.option(
    "--timeout",
    default=300.0,
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long to wait for the nodes to join the cluster. Default: 300.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Go on even if that stops nodes that another person added, or restarts the nodes of a head that"
    " SSH cannot reach.",
)
def up(call: Call, timeout: float, force: bool) -> None:
    """Start and stop nodes until the cluster matches the inventory.

    Returns when every node is alive.
    """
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
    starter = call.inventory.path.parent / "grpo/job.toml"
    job = starter if starter.is_file() else call.inventory.path.with_name("ppo.toml")
    submit = call.hint("submit", str(job))
    seconds = time.monotonic() - began
    console.say(f"Cluster {status.cluster} is up ({seconds:.1f} s). Next: {submit}", "green")


@verb
def status(call: Call) -> int:
    """Show the cluster's nodes, GPUs and jobs.

    The exit status is 1 unless all nodes are alive.
    """
    from clusterctl.cli.views import tables

    found = call.cluster.status()
    call.report(found)
    tables.status(found)
    return 0 if found.whole else 1


@verb
@click.option(
    "--force",
    is_flag=True,
    help="Stop the cluster even while anybody's jobs are running or queued. Running jobs do not save first.",
)
def down(call: Call, force: bool) -> None:
    """Stop the cluster, and keep its run folders.

    Refuses while jobs are running or queued, unless you give --force.
    """
    call.report(call.cluster.down(force))


@verb
@click.option(
    "--collective", is_flag=True, help="Also test the network with a real all-reduce over all nodes."
)
@click.option(
    "--timeout",
    default=120.0,
    type=click.FloatRange(1),
    metavar="SECONDS",
    help="How long to wait for the all-reduce of --collective. Default: 120.",
)
@click.option(
    "--bundle",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Also write a zip file to attach to a bug report.",
)
def doctor(call: Call, collective: bool, timeout: float, bundle: Path | None) -> int:
    """Check every node and the network links between them.

    The exit status is 1 if a check fails.
    """
    from clusterctl.cli.views import tables
    from clusterctl.control import console

    report = call.cluster.doctor(collective, timeout, bundle)
    call.report(report)
    tables.findings(report)
    if bundle:
        console.say(f"Wrote {bundle}. It holds host names and addresses, and no token or variable's value")
    return 1 if report.failed else 0


@verb
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@click.option("--name", help="The cluster's name. Default: lab.")
@click.option("--user", help="The user name to log in with over SSH.")
@click.option(
    "--key",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="The private key file to log in with over SSH.",
)
@click.option("--jump", metavar="HOST", help="The SSH jump host through which the nodes are reached.")
@click.option(
    "--python",
    metavar="PATH",
    help="The path of Python 3.8 or later on the nodes. Needed only if their PATH has none.",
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
    files = init(user_path(call.inventory_path), list(hosts), name, given, call.fleet)

    written = [str(file) for file in files]
    call.report({"written": written})
    console.say(f"Wrote {', '.join(written)}. Next: {call.hint('up')}", "green")


VERBS = [init, up, status, down, doctor]
