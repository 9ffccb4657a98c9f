"""The cluster's verbs as Fabric tasks, for a fabfile of your own: see examples/fabfile.py.

`fab up` logs in through the system's OpenSSH, as the command line does. Given a stock `fabric.Connection`,
as by `fab -H gpu1 up`, a task uses it for that host, and Paramiko with the same settings for the others.
"""

import contextlib
from collections.abc import Iterator

import fabric
import invoke
import paramiko

from clusterctl import console
from clusterctl.cluster import down as stopping
from clusterctl.cluster import status as asking
from clusterctl.cluster import up as starting
from clusterctl.config.inventory import LOCAL, Login, load_inventory
from clusterctl.errors import Error
from clusterctl.remote import openssh
from clusterctl.remote.fleet import Fleet


@fabric.task
def up(c: invoke.Context, inventory: str = "inventory.toml") -> asking.Status:
    """Make the cluster match the inventory."""
    with _fleet(c) as fleet:
        return _said(starting.up(load_inventory(inventory), fleet))


@fabric.task
def status(c: invoke.Context, inventory: str = "inventory.toml") -> asking.Status:
    """Show the nodes. Fails unless all are alive."""
    with _fleet(c) as fleet:
        return _said(asking.status(load_inventory(inventory), fleet))


@fabric.task
def down(c: invoke.Context, inventory: str = "inventory.toml", force: bool = False) -> None:
    """Stop this cluster, and keep its run folders."""
    with _fleet(c) as fleet:
        stopping.down(load_inventory(inventory), fleet, force)
        fleet.log_out()


def _said(found: asking.Status) -> asking.Status:
    for node in found.nodes:
        console.say(f"{node.name}: {node.state}")
    if not found.whole:
        raise Error(found.problem or "not every node is alive; run `up`")
    return found


@contextlib.contextmanager
def _fleet(c: invoke.Context) -> Iterator[Fleet]:
    with contextlib.ExitStack() as stack:

        def like_theirs(login: Login) -> fabric.Connection:
            if login.host == LOCAL:
                return openssh.connect(login)
            return _checked(
                c if login.host == c.original_host else stack.enter_context(_stock(login, c.config))
            )

        try:
            yield stack.enter_context(
                Fleet(like_theirs if isinstance(c, fabric.Connection) else openssh.connect)
            )
        except Error as error:
            raise invoke.Exit(f"error: {error}", error.exit_code) from None


def _stock(login: Login, config: fabric.Config) -> fabric.Connection:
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


def _checked(connection: fabric.Connection) -> fabric.Connection:
    """Fabric accepts any host key, and we are about to send the cluster's token."""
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
