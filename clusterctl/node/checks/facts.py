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
    """Returns which machine this is, and the state of its Ray."""
    if platform.system() != "Linux":
        raise Refusal(f"it runs {platform.system()}, and a node must run Linux")
    return {
        "machine": f"{procs.boot_id()} {Path('/proc/self/ns/net').stat().st_ino}",
        "interfaces": net.interfaces(),
        "service": service.state(cluster),
    }


def gather(cluster: str, runtime: RuntimeSpec | None, with_gpus: bool = True) -> NodeFacts:
    found = detect(with_gpus)
    facts: NodeFacts = {
        **brief(cluster),
        "hostname": socket.gethostname(),
        "ssh_ip": [*os.environ.get("SSH_CONNECTION", "").split()[2:3], None][0],
        "cpus": limits.cpus(),
        "memory": limits.memory(),
        "gpus": found["cards"],
        "driver": found["driver"],
        "gpu_survey": found,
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


def tool(*command: str) -> str:
    """Returns what a program prints, or "" if it is absent, fails or hangs."""
    return shell.output(*command) or ""


def npus() -> int:
    counted = re.search(r"Total Count\s*:\s*(\d+)", tool("npu-smi", "info", "-l"))
    return len(list(Path("/dev").glob("davinci[0-9]*"))) or (int(counted[1]) if counted else 0)


def pythons() -> dict[str, dict[str, str]]:
    """Returns the interpreters in the usual places, with the versions of their packages."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and only `init` needs it

    home = Path.home()
    places = (*_VENVS, "*/envs/*", ".conda/envs/*", ".pyenv/versions/*")
    found = [f"~/{path.relative_to(home)}" for at in places for path in home.glob(f"{at}/bin/python")]
    found += [str(path) for at in ("*", "*/envs/*") for path in Path("/opt").glob(f"{at}/bin/python")]

    def probe(python: str) -> dict[str, str]:
        with contextlib.suppress(Refusal, OSError):
            return versions(python, None, {})
        return {}

    paths = [*dict.fromkeys([sys.executable, *sorted(found)[:50]])]
    with ThreadPoolExecutor(8) as pool:
        return {path: known for path, known in zip(paths, pool.map(probe, paths)) if known}
