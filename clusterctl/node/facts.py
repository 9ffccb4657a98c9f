"""What a node is and has. Changes nothing."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from . import Refusal, autostart, net, procs, service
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
        "npus": npus(),
        "starts_at_boot": autostart.installed(cluster),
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


def npus() -> int:
    counted = re.search(r"Total Count\s*:\s*(\d+)", tool("npu-smi", "info", "-l"))
    return len(list(Path("/dev").glob("davinci[0-9]*"))) or (int(counted[1]) if counted else 0)


def pythons() -> dict[str, dict[str, Any]]:
    """The interpreters in the usual places, with the versions of what they hold."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and only `init` needs it

    home = [
        "*",
        ".venv",
        "*/.venv",
        "*/envs/*",
        ".conda/envs/*",
        ".pyenv/versions/*",
        "venvs/*",
        ".virtualenvs/*",
    ]
    found = [
        f"~/{path.relative_to(Path.home())}" for at in home for path in Path.home().glob(f"{at}/bin/python")
    ]
    found += [str(path) for at in ("*", "*/envs/*") for path in Path("/opt").glob(f"{at}/bin/python")]

    def probe(python: str) -> dict[str, Any]:
        with contextlib.suppress(Refusal, OSError):
            return versions(python, None, {})
        return {}

    paths = [*dict.fromkeys(filter(None, [shutil.which("python3"), *sorted(found)[:50]]))]
    with ThreadPoolExecutor(8) as pool:
        return {path: known for path, known in zip(paths, pool.map(probe, paths)) if known}
