"""Runs `ray start --block` with no outside traffic. Unlike the rest of node/, it uses the runtime's Python.

Even with usage statistics off, a head probes three cloud metadata services unless its home folder holds
`ray_bootstrap_config.yaml`. So the dashboard gets a home of its own, and the raylet, from which jobs
descend, gets the real one back.

This needs private parts of Ray. If one that only saves time is missing, the start goes on with a note in
the log. If one that stops outside traffic is missing, the head does not start.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import site
import socket
import sys
import time
from pathlib import Path
from typing import Any

REAL_HOME = str(Path.home())
_UNSUPPORTED = (
    "clusterctl cannot start this Ray: {}. Install a tested release; see docs/guides/set-up-python.md"
)
_SLOWER = "clusterctl: this Ray lacks a private part that speeds up its start ({}); going on without it"


def adjust(params: Any, head: bool) -> None:
    """Changes Ray's parameters. Ray calls it as its RAY_START_HOOK."""
    if head and not (hasattr(params, "ray_client_server_port") and hasattr(params, "env_vars")):
        sys.exit(_UNSUPPORTED.format("its start hook cannot set Ray Client's port and the raylet's HOME"))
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
    """Starts the head's raylet, for which all workers wait, before the dashboard, which takes seconds."""
    try:
        from ray._private.node import Node

        start_dashboard = Node.start_api_server
        start_raylet = Node.start_ray_processes
    except (ImportError, AttributeError) as error:
        return print(_SLOWER.format(error), flush=True)

    def defer(node: Any, **options: Any) -> None:
        node._webui_url = None
        node.start_ray_processes = lambda: (start_raylet(node), start_dashboard(node, **options))

    Node.start_api_server = defer


def await_head(address: str) -> None:
    """Waits for the head, since Ray's own retries are slow and too few. The supervisor sets the deadline."""
    ip, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError):
            socket.create_connection((ip, int(port)), timeout=2).close()
            break
        time.sleep(0.1)
    try:
        from ray._raylet import GcsClient

        head = GcsClient(address=address)
        while not any(node.is_head_node for node in head.get_all_node_info(timeout=60).values()):
            time.sleep(0.1)
    except (ImportError, AttributeError, TypeError) as error:
        print(_SLOWER.format(error), flush=True)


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
    os.environ.setdefault("RAY_JOB_START_TIMEOUT_SECONDS", "1860")  # longer than a job's `pip` may take
    try:
        from ray.scripts import scripts

        ray_main = scripts.main
    except (ImportError, AttributeError) as error:
        sys.exit(_UNSUPPORTED.format(error))
    if "--head" in sys.argv and "RAY_START_HOOK" not in inspect.getsource(scripts):
        sys.exit(_UNSUPPORTED.format("it has no RAY_START_HOOK"))

    for argument in sys.argv:
        if argument.startswith("--address="):
            await_head(argument.partition("=")[2])
    sys.argv = ["ray", "start", "--block", "--log-style=record", "--log-color=false", *sys.argv[1:]]
    ray_main()


if __name__ == "__main__":
    main()
