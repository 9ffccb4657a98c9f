"""Reports a node's hardware, software and Ray. Nothing here changes the node."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import socket
import sys
from pathlib import Path

from .. import Refusal, RefusalWithFix, service
from ..gpus.detection import detect
from ..host import autostart, limits, net, procs, shell
from ..host.runtime import versions
from ..records import NodeFacts, RuntimeSpec

_VENVS = ("*", ".venv", "*/.venv", "venvs/*", ".virtualenvs/*")


def brief(cluster: str) -> NodeFacts:
    """Returns this machine's identity, its network interfaces and the state of its Ray."""
    if platform.system() != "Linux":
        raise Refusal(f"this node runs {platform.system()}, and a node must run Linux")
    return {
        "machine": f"{procs.boot_id()} {Path('/proc/self/ns/net').stat().st_ino}",
        "interfaces": net.interfaces(),
        "service": service.state(cluster),
    }


def gather(cluster: str, runtime: RuntimeSpec | None, with_gpus: bool = True) -> NodeFacts:
    """Returns what `up` needs to know of this node: its hardware, its Ray and the runtime's versions.

    A broken runtime raises no error here. It is reported in the keys `runtime_error` and `runtime_fix`.
    """
    found = detect(with_gpus)
    facts: NodeFacts = {
        **brief(cluster),
        "hostname": socket.gethostname(),
        "ssh_ip": _ssh_ip(),
        "cpus": limits.cpus(),
        "memory": limits.memory(),
        "gpus": found["gpus"],
        "driver": found["driver"],
        "gpu_facts": found,
        "npus": npus(),
        "starts_at_boot": autostart.installed(cluster),
        "versions": {},
    }
    try:
        if runtime:
            facts["versions"] = versions(**runtime)
    except RefusalWithFix as error:
        facts["runtime_error"] = error.problem
        facts["runtime_fix"] = error.fix
    except Refusal as error:
        facts["runtime_error"] = str(error)
    return facts


def _ssh_ip() -> str | None:
    """Returns the address of this node at which the SSH session arrived, or None if there is no session."""
    fields = os.environ.get("SSH_CONNECTION", "").split()
    return fields[2] if len(fields) > 2 else None


def tool(*command: str) -> str:
    """Returns what a program prints, or "" if it is absent, fails or hangs."""
    return shell.output(*command) or ""


def npus() -> int:
    """Returns the number of Ascend NPUs on this node, by their device files or else by npu-smi."""
    counted = re.search(r"Total Count\s*:\s*(\d+)", tool("npu-smi", "info", "-l"))
    devices = list(Path("/dev").glob("davinci[0-9]*"))
    if devices:
        return len(devices)
    return int(counted[1]) if counted else 0


def pythons() -> dict[str, dict[str, str]]:
    """Finds the Python interpreters in the usual places. Returns their package versions, by path."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and only `init` needs it

    home = Path.home()
    places = (*_VENVS, "*/envs/*", ".conda/envs/*", ".pyenv/versions/*")
    found: list[str] = []
    for place in places:
        found += [f"~/{path.relative_to(home)}" for path in home.glob(f"{place}/bin/python")]
    for place in ("*", "*/envs/*"):
        found += [str(path) for path in Path("/opt").glob(f"{place}/bin/python")]

    def probe(python: str) -> dict[str, str]:
        with contextlib.suppress(Refusal, OSError):
            return versions(python, None, {})
        return {}

    candidates = [sys.executable, *sorted(found)[:50]]
    paths = list(dict.fromkeys(candidates))  # without duplicates
    with ThreadPoolExecutor(8) as pool:
        return {path: known for path, known in zip(paths, pool.map(probe, paths)) if known}
