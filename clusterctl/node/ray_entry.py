"""`ray start --block`, made silent. Unlike the rest of the package, it runs in the runtime's Python.

Even with usage statistics off, a head probes three cloud metadata services unless its home folder holds
`ray_bootstrap_config.yaml`. So the dashboard gets a home of its own, and the raylet, from which jobs
descend, gets the real one back.
"""

from __future__ import annotations

import contextlib
import os
import site
import socket
import sys
import time
from pathlib import Path
from typing import Any

REAL_HOME = str(Path.home())


def adjust(params: Any, head: bool) -> None:
    """Ray's start hook."""
    params.ray_client_server_port = None  # no flag turns Ray Client off
    if head:
        start_raylet_first()
        params.env_vars = {**(params.env_vars or {}), "HOME": REAL_HOME}
        home = Path.cwd() / "home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    del os.environ["RAY_START_HOOK"]


def start_raylet_first() -> None:
    """Ray waits seconds for the dashboard before it starts the head's raylet, for which all workers wait."""
    from ray._private.node import Node

    if not all(hasattr(Node, name) for name in ("start_api_server", "start_ray_processes")):
        return  # a Ray that starts in another way is only slower
    start_dashboard, start_raylet = Node.start_api_server, Node.start_ray_processes

    def defer(node: Any, **options: Any) -> None:
        node._webui_url = None
        node.start_ray_processes = lambda: (start_raylet(node), start_dashboard(node, **options))

    Node.start_api_server = defer


def await_head(address: str) -> None:
    """Ray's own tries are seconds apart, and too few for a slow head. The supervisor has the deadline."""
    from ray._raylet import GcsClient

    ip, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError):
            socket.create_connection((ip, int(port)), timeout=2).close()
            break
        time.sleep(0.1)
    head = GcsClient(address=address)
    while not any(node.is_head_node for node in head.get_all_node_info(timeout=60).values()):
        time.sleep(0.1)


def main() -> None:
    os.environ.update(
        RAY_START_HOOK="__main__.adjust",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",  # one report is sent even so; without a scheme it fails unsent
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    )
    # Idle workers would serve no job of ours: each has its own working folder, and so its own workers.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    from ray.scripts import scripts

    for argument in sys.argv:
        if argument.startswith("--address="):
            await_head(argument.partition("=")[2])
    sys.argv = ["ray", "start", "--block", "--log-style=record", "--log-color=false", *sys.argv[1:]]
    scripts.main()


if __name__ == "__main__":
    main()
