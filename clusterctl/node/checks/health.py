"""Gathers the facts that `doctor` checks, beyond those that every `up` needs."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import resource
import socket
import threading
import time
from pathlib import Path
from typing import Any

from .. import Refusal, service
from ..files import file_io
from ..gpus import gpu_health
from ..host import limits, procs, toolchain
from ..host.runtime import resolve
from ..records import NodeFacts, RuntimeSpec

PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")


def gather(
    cluster: str,
    runtime: RuntimeSpec | None,
    data_dir: str,
    variables: dict[str, str] | None = None,
    with_gpus: bool = True,
) -> NodeFacts:
    """Returns the facts that `doctor` checks: proxies, compilers, free space, limits and other GPU users.

    `variables` are the inventory's [env]. They are used if the node's runtime is not built yet.
    """
    try:
        env = resolve(**runtime)[1] if runtime else dict(os.environ)
        tools = toolchain.find(runtime, variables or {})
    except Refusal:  # the check of the runtime reports it
        env = dict(os.environ)
        tools = {}

    available = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return {
        "proxies": sorted(name for name in env if name.lower() in PROXIES and env[name]),
        "no_proxy": env.get("no_proxy") or env.get("NO_PROXY") or "",
        "compiler": tools.get("c++"),
        "tools": tools,
        "gpu_users": _gpu_users(cluster) if with_gpus else [],
        "free": {folder: file_io.free_bytes(folder) for folder in ("/dev/shm", "/tmp", data_dir)},
        "free_memory": int(available[1]) << 10 if available else None,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "processes": limits.processes(),
        "locked_memory": resource.getrlimit(resource.RLIMIT_MEMLOCK)[1],
        "rdma": any(Path("/sys/class/infiniband").glob("*")),
        "logind": _logind(),
    }


def now() -> float:
    """Returns the time on this node's clock, for comparison with the clocks of other machines."""
    return time.time()


def own_address() -> str | None:
    """Returns the address that this node's own hostname resolves to, or None if that takes over a second."""
    found: list[str] = []

    def look_up() -> None:
        with contextlib.suppress(OSError):
            found.append(socket.gethostbyname(socket.gethostname()))

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(1)
    return found[0] if found else None


def _user(uid: int) -> str:
    """Returns the name of the account with this ID, or the ID as text if it has no name."""
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _gpu_users(cluster: str) -> list[dict[str, Any]]:
    """Returns the processes on the GPUs that do not belong to this cluster."""
    try:
        users: list[dict[str, Any]] = []
        for gpu in gpu_health.read():
            users += [{**user, "uuid": gpu["uuid"]} for user in gpu["users"]]
    except Refusal:  # the check of the driver reports it
        return []

    state = service.state(cluster)
    if not users:
        return []
    ours = procs.members(cluster, [state.get("supervisor"), state.get("ray")])
    return [user for user in users if user["pid"] not in ours]


def _logind_settings() -> dict[str, str]:
    """Returns the settings of systemd-logind: its defaults, overridden by its configuration files."""
    folders = [Path(root, "systemd") for root in ("/usr/lib", "/run", "/etc")]
    drop_ins = {}
    for folder in folders:
        for file in folder.glob("logind.conf.d/*.conf"):
            drop_ins[file.name] = file
    files = [folder / "logind.conf" for folder in folders]
    files += [drop_ins[name] for name in sorted(drop_ins)]

    settings = {"KillUserProcesses": "no", "RemoveIPC": "yes", "KillExcludeUsers": "root"}
    for file in files:
        with contextlib.suppress(OSError):
            settings.update(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", file.read_text(), re.M))
    return settings


def _logind() -> dict[str, bool]:
    """Returns whether systemd-logind kills this user's processes, or removes their IPC, at logout."""
    if not Path("/run/systemd/seats").exists():
        return {"kills": False, "removes_ipc": False}

    settings = _logind_settings()
    user = _user(os.getuid())
    yes = ("yes", "true", "on", "1")
    only_users = settings.get("KillOnlyUsers", "").split()
    kills = user in only_users if only_users else settings["KillUserProcesses"].lower() in yes
    lingers = Path("/var/lib/systemd/linger", user).exists()
    return {
        "kills": kills and user not in settings["KillExcludeUsers"].split(),
        "removes_ipc": settings["RemoveIPC"].lower() in yes and os.getuid() >= 1000 and not lingers,
    }
