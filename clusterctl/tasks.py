"""Fabric tasks to import into your own fabfile: see examples/fabfile.py and docs/python-api.md.

`fab up` logs in through the system's OpenSSH, as the command line does. A task may instead be given a stock
`fabric.Connection`, as `fab -H gpu1 up` does. The task then uses that connection for its host, and logs in to
the other hosts through Paramiko with the same settings.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import fabric
import invoke
import paramiko

from clusterctl.api import Cluster, Error, Report, Run, Status
from clusterctl.cli.views import live, tables
from clusterctl.common.config.inventory import LOCAL, Login
from clusterctl.common.config.nearest import INVENTORY, nearest_inventory
from clusterctl.control import console
from clusterctl.control.ssh import openssh
from clusterctl.control.ssh.fleet import Fleet


@fabric.task
def up(c: invoke.Context, inventory: str = INVENTORY, force: bool = False) -> Status:
    """Start and stop nodes until the cluster matches the inventory."""
    with _cluster(c, inventory) as cluster:
        return _require_alive(cluster.up(force=force))


@fabric.task
def status(c: invoke.Context, inventory: str = INVENTORY) -> Status:
    """Show the state of each node. Fails unless all nodes are alive."""
    with _cluster(c, inventory) as cluster:
        return _require_alive(cluster.status())


@fabric.task
def down(c: invoke.Context, inventory: str = INVENTORY, force: bool = False) -> None:
    """Stop this cluster, and keep its run folders."""
    with _cluster(c, inventory) as cluster:
        cluster.down(force)


@fabric.task
def doctor(c: invoke.Context, inventory: str = INVENTORY, collective: bool = False) -> Report:
    """Check every node and the network links between them. Fails if a check fails."""
    with _cluster(c, inventory) as cluster:
        report = cluster.doctor(collective)
        tables.findings(report)
        if report.failed:
            raise Error("a check has failed")
        return report


@fabric.task(iterable=["set"])
def play(
    c: invoke.Context,
    playbook: str,
    inventory: str = INVENTORY,
    set: list[str] | None = None,
    check: bool = False,
) -> dict[str, Any]:
    """Prepare the nodes by running a playbook. Fails if a step fails."""
    with _cluster(c, inventory) as cluster:
        result = cluster.play(playbook, set or (), check=check)
        if result["failed"]:
            raise Error("a step has failed")
        return result


@fabric.task(iterable=["set"])
def submit(c: invoke.Context, job: str, inventory: str = INVENTORY, set: list[str] | None = None) -> Run:
    """Submit a job and show its progress until it ends. Fails unless the run succeeds."""
    with _cluster(c, inventory) as cluster:
        [loaded] = cluster.loader.load(job, set or ())
        [run] = cluster.start([loaded])
        console.say(f"Submitted {run.id}", "bold")
        run = live.View(cluster.target(), None, loaded.job).follow(run)
        if run.status != "SUCCEEDED":
            raise Error(f"{run.id} {run.status}: {run.message}")
        console.say(f"{run.id} {run.status}", "green")
        return run


@contextlib.contextmanager
def group(
    c: invoke.Context, inventory: str = INVENTORY, nodes: Sequence[str] = (), labels: Sequence[str] = ()
) -> Iterator[fabric.ThreadingGroup]:
    """Yields the inventory's nodes as a Fabric group that uses `fab`'s settings, such as sudo's password."""
    with _cluster(c, inventory) as cluster, cluster.group(nodes, labels) as connections:
        for connection in connections:
            connection.config = c.config
        yield connections


def _require_alive(found: Status) -> Status:
    """Prints each node's state, and raises an error unless all nodes are alive."""
    for node in found.nodes:
        console.say(f"{node.name}: {node.state}")
    if not found.whole:
        raise Error(found.problem or "not every node is alive; run `up`")
    return found


@contextlib.contextmanager
def _cluster(c: invoke.Context, inventory: str) -> Iterator[Cluster]:
    """Opens the cluster for a Fabric task. An error of clusterctl makes `fab` exit with its message."""
    with contextlib.ExitStack() as stack:

        def connect(login: Login) -> fabric.Connection:
            if login.host == LOCAL or not isinstance(c, fabric.Connection):
                return openssh.connect(login)

            if login.host == c.original_host:
                connection = c
            else:
                connection = stack.enter_context(_paramiko_connection(login, c.config))
            connection._set(login=login)  # `Host.python` reads the login from the connection
            return _require_known_host_keys(connection)

        path = nearest_inventory() if inventory == INVENTORY else inventory
        try:
            yield stack.enter_context(Cluster(path, Fleet(connect)))
        except Error as error:
            raise invoke.Exit(f"error: {error}", error.exit_code) from None


def _paramiko_connection(login: Login, config: fabric.Config) -> fabric.Connection:
    """Returns a stock Fabric connection, which uses Paramiko, for a login from the inventory."""
    return fabric.Connection(
        login.host,
        user=login.user,
        port=login.port,
        config=config,
        gateway=fabric.Connection(login.jump, config=config) if login.jump else None,
        forward_agent=login.forward_agent,
        connect_timeout=10,
        connect_kwargs={"key_filename": [login.key]} if login.key else None,
    )


def _require_known_host_keys(connection: fabric.Connection) -> fabric.Connection:
    """Makes a connection and its jump hosts reject any host key that is not in ~/.ssh/known_hosts.

    Fabric accepts any host key by default, which is unsafe because the cluster's token is sent to the host.
    """
    hop = connection
    while isinstance(hop, fabric.Connection):
        try:
            hop.client.load_system_host_keys()
        except paramiko.hostkeys.InvalidHostKey:
            raise Error(
                "Paramiko cannot read ~/.ssh/known_hosts; run `fab` without -H, to use OpenSSH"
            ) from None
        hop.client.set_missing_host_key_policy(paramiko.RejectPolicy())
        hop = hop.gateway
    return connection
