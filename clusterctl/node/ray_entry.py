"""`ray start --block`, made silent. Unlike the rest of the package, it runs in the runtime's Python.

Even with usage statistics off, a head probes three cloud metadata services unless its home folder holds
`ray_bootstrap_config.yaml`. So the dashboard gets a home of its own, and the raylet, from which jobs
descend, gets the real one back.
"""

from __future__ import annotations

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
        params.env_vars = {**(params.env_vars or {}), "HOME": REAL_HOME}
        home = Path.cwd() / "home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    del os.environ["RAY_START_HOOK"]


def await_head(address: str) -> None:
    """Ray's own retries sleep for seconds. The supervisor holds the deadline."""
    ip, _, port = address.rpartition(":")
    while True:
        try:
            return socket.create_connection((ip, int(port)), timeout=2).close()
        except OSError:
            time.sleep(0.1)


def main() -> None:
    os.environ.update(
        RAY_START_HOOK="__main__.adjust",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",  # one report is sent even so; without a scheme it fails unsent
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    )
    from ray.scripts import scripts

    for argument in sys.argv:
        if argument.startswith("--address="):
            await_head(argument.partition("=")[2])
    sys.argv = ["ray", "start", "--block", "--log-style=record", "--log-color=false", *sys.argv[1:]]
    scripts.main()


if __name__ == "__main__":
    main()
