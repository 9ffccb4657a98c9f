"""What a node is and has. Changes nothing."""

from __future__ import annotations

import os
import platform
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from . import Refusal, net, procs, service
from .runtime import versions


def brief(cluster: str) -> dict[str, Any]:
    """Which machine this is, and what it runs."""
    if platform.system() != "Linux":
        raise Refusal(f"it runs {platform.system()}, and a node must run Linux")
    return {
        "machine": f"{procs.boot_id()} {Path('/proc/self/ns/net').stat().st_ino}",
        "interfaces": net.interfaces(),
        "service": service.state(cluster),
    }


def gather(cluster: str, runtime: dict[str, Any] | None) -> dict[str, Any]:
    facts = {
        **brief(cluster),
        "hostname": socket.gethostname(),
        "ssh_ip": [*os.environ.get("SSH_CONNECTION", "").split()[2:3], None][0],
        "cpus": len(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "gpus": gpus(),
        "npus": len(list(Path("/dev").glob("davinci[0-9]*"))),
        "versions": {},
    }
    try:
        if runtime:
            facts["versions"] = versions(**runtime)
    except Refusal as error:
        facts["runtime_error"] = str(error)
    return facts


def tool(*command: str) -> str:
    """What a vendor's tool prints; nothing if it is absent, fails or hangs."""
    if not shutil.which(command[0]):
        return ""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def gpus() -> list[dict[str, Any]]:
    text = tool("nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits")
    rows = [
        [cell.strip() for cell in line.split(",", 3)] for line in text.splitlines() if line.count(",") >= 3
    ]
    return [
        {"index": int(index), "uuid": uuid, "memory": int(mib) << 20 if mib.isdigit() else 0, "name": name}
        for index, uuid, mib, name in rows
    ]
