"""Runs `ray start --block` so that Ray contacts nothing outside the cluster.

Unlike the rest of node/, this file runs in the runtime's Python.

Even with usage statistics off, a head probes three cloud metadata services unless its home folder holds
`ray_bootstrap_config.yaml`. So the dashboard gets a separate home folder with that file. The raylet, which
starts the jobs, keeps the real home folder.

This relies on private parts of Ray. If a part that only saves time is missing, Ray starts with a note in the
log. If a part that prevents outside traffic is missing, the head does not start.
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
    """Turns Ray Client off, and gives the head's dashboard a separate home folder.

    It is Ray's RAY_START_HOOK.
    """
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
    """Patches Ray to start the head's raylet before the dashboard.

    All workers wait for that raylet, and the dashboard takes seconds to start.
    """
    try:
        from ray._private.node import Node

        start_dashboard = Node.start_api_server
        start_raylet = Node.start_ray_processes
    except (ImportError, AttributeError) as error:
        print(_SLOWER.format(error), flush=True)
        return

    def defer(node: Any, **options: Any) -> None:
        def start_both() -> None:
            start_raylet(node)
            start_dashboard(node, **options)

        node._webui_url = None
        node.start_ray_processes = start_both

    Node.start_api_server = defer


def await_head(address: str) -> None:
    """Waits until the head accepts connections and its raylet has registered, before a worker starts.

    Ray's own retries are slow and too few. There is no time limit here, since the supervisor enforces one.
    """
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
    """Sets Ray's environment variables, checks that this Ray is supported, and runs `ray start --block`."""
    os.environ.update(
        RAY_START_HOOK="__main__.adjust",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",  # Ray still tries one report; a URL with no scheme stops it
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    )
    # Prestarted workers would never be used: each job has its own working folder, and so its own workers.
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
