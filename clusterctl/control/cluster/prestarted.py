"""Handles prestarted nodes, on which the user starts Ray by hand.

It prints the command to run on such a node, and waits for a prestarted head.
"""

import shlex
import time

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.cluster import spec
from clusterctl.control.cluster.access import outside_api
from clusterctl.control.ray.ray_api import Denied, RayApi
from clusterctl.control.ssh.fleet import Fleet
from clusterctl.errors import BadInput, Error


def await_head(inventory: Inventory, fleet: Fleet, seconds: float) -> RayApi:
    """Returns the Ray API of a head that clusterctl does not start, once that head is alive.

    A head that the inventory marks `prestarted` is waited for. A head given only as cluster.address must
    answer at once.
    """
    is_prestarted = bool(inventory.nodes) and inventory.nodes[inventory.head].prestarted
    deadline = time.monotonic() + seconds
    instructed = False
    while True:
        try:
            api = outside_api(inventory, fleet)
            if any(node.head and node.alive for node in api.nodes()):
                return api
            raise Error("Ray lists no live head")
        except (BadInput, Denied):
            raise
        except Error as error:
            if not is_prestarted or time.monotonic() > deadline:
                raise Error(
                    f"{error}. Check cluster.address, and that the head runs with a --dashboard-host "
                    "that can be reached from here; or set cluster.via to an SSH host that can reach it"
                ) from None
        if not instructed:
            port = inventory.cluster.port or spec.DEFAULT_PORT
            instruct(inventory, inventory.head, port, "", bool(inventory.cluster.token_file), seconds)
            instructed = True
        time.sleep(1)


def instruct(inventory: Inventory, name: str, port: int, head_ip: str, token: bool, seconds: float) -> None:
    """Prints the commands that the user must run on a prestarted node to make it join the cluster."""
    title = f"{name} is prestarted and has not joined. Waiting up to {seconds:g} s. On {name}, run:"
    console.say(title, "bold")
    if token:
        cluster = inventory.cluster
        source = cluster.token_file or f"{_token_path(inventory)} on {inventory.head}"
        console.say(f"  # Once: paste the token from {source}, then Ctrl-D. Never put it on a command line.")
        console.say(f"  (umask 077; mkdir -p ~/.clusterctl/{cluster.name}; cat > {_token_path(inventory)})")
    console.say(f"  {command(inventory, name, port, head_ip, token)}")


def _token_path(inventory: Inventory) -> str:
    return f"~/.clusterctl/{inventory.cluster.name}/token"


def command(inventory: Inventory, name: str, port: int, head_ip: str, token: bool) -> str:
    """Returns the shell command that starts Ray on a prestarted node.

    The inventory's [env] is left out, since it may hold secrets.
    """
    node = inventory.nodes[name]
    ip = inventory.declared_ip(name)
    assert ip

    variables = spec.variables(inventory, name, ip, "${nic}")
    variables["RAY_AUTH_MODE"] = "token" if token else "disabled"
    if token:
        variables["RAY_AUTH_TOKEN_PATH"] = _token_path(inventory).replace("~", "$HOME")
    assignments = " ".join(f'{key}="{value}"' for key, value in variables.items())

    if name == inventory.head:
        arguments = _head_arguments(str(inventory.cluster.address), port)
    else:
        arguments = [f"--address={head_ip}:{port}"]
    arguments += spec.arguments(inventory, name, ip)

    python = node.python or inventory.runtime.python or "python"
    python = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    steps = [
        node.activate or inventory.runtime.activate,
        f"nic=$(ip -o -4 addr show to {ip} | awk '{{print $2}}')",
        f"{assignments} {python} -m ray.scripts.scripts start {shlex.join(arguments)}",
    ]
    return " && ".join(filter(None, steps))


def _head_arguments(address: str, port: int) -> list[str]:
    """Returns the arguments of `ray start` for a head whose dashboard must answer at `address`."""
    dashboard_host = "127.0.0.1" if "//127.0.0.1" in address else "0.0.0.0"
    arguments = ["--head", f"--port={port}", f"--dashboard-host={dashboard_host}", "--disable-usage-stats"]

    dashboard_port = address.rpartition(":")[2]
    if dashboard_port.isdigit():
        arguments.append(f"--dashboard-port={dashboard_port}")
    return arguments
