"""Handles nodes on which somebody else starts Ray: prints their command, and waits for such a head."""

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
    """Waits for a head that the inventory marks `prestarted`. A bare address must answer at once."""
    marked = bool(inventory.nodes) and inventory.nodes[inventory.head].prestarted
    deadline = time.monotonic() + seconds
    told = False
    while True:
        try:
            api = outside_api(inventory, fleet)
            if any(node.head and node.alive for node in api.nodes()):
                return api
            raise Error("Ray lists no live head")
        except (BadInput, Denied):
            raise
        except Error as error:
            if not marked or time.monotonic() > deadline:
                raise Error(
                    f"{error}. Check cluster.address, and that the head runs with a --dashboard-host "
                    "that can be reached from here; or set cluster.via to an SSH host that can reach it"
                ) from None
        if not told:
            port = inventory.cluster.port or spec.DEFAULT_PORT
            instruct(inventory, inventory.head, port, "", bool(inventory.cluster.token_file), seconds)
            told = True
        time.sleep(1)


def instruct(inventory: Inventory, name: str, port: int, head_ip: str, token: bool, seconds: float) -> None:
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
    """Returns the sh line that starts Ray there. The inventory's [env] is left out: it may hold secrets."""
    node = inventory.nodes[name]
    ip = inventory.declared_ip(name)
    assert ip
    variables = spec.variables(inventory, name, ip, "${nic}")
    variables["RAY_AUTH_MODE"] = "token" if token else "disabled"
    variables |= {"RAY_AUTH_TOKEN_PATH": _token_path(inventory).replace("~", "$HOME")} if token else {}
    arguments = [f"--address={head_ip}:{port}"]
    if name == inventory.head:
        dashboard = str(inventory.cluster.address).rpartition(":")[2]
        host = "127.0.0.1" if "//127.0.0.1" in str(inventory.cluster.address) else "0.0.0.0"
        arguments = ["--head", f"--port={port}", f"--dashboard-host={host}", "--disable-usage-stats"]
        arguments += [f"--dashboard-port={dashboard}"] if dashboard.isdigit() else []
    python = node.python or inventory.runtime.python or "python"
    python = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    arguments += spec.arguments(inventory, name, ip)
    assignments = " ".join(f'{key}="{value}"' for key, value in variables.items())
    steps = [
        node.activate or inventory.runtime.activate,
        f"nic=$(ip -o -4 addr show to {ip} | awk '{{print $2}}')",
        f"{assignments} {python} -m ray.scripts.scripts start {shlex.join(arguments)}",
    ]
    return " && ".join(filter(None, steps))
