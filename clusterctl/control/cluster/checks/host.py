"""Checks each node's free space and memory, its limits, and that a logout does not end Ray."""

from collections.abc import Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes

GIB = 1 << 30
OPEN_FILES = 8192
PROCESSES = 4096
RAISE_LIMITS = "raise it with `clusterctl play limits`, or in /etc/security/limits.d"


def _size(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB" if amount >= GIB else f"{amount / 2**20:.0f} MiB"


def room(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        free = dict(nodes.facts[name]["free"])
        shm = free.pop("/dev/shm")
        store = nodes.inventory.nodes[name].object_store_memory
        needed = 0 if nodes.running(name) else store or 2 * GIB
        if shm < needed:
            detail = f"/dev/shm has {_size(shm)} free, and Ray's object store wants {_size(needed)}"
            fix = "enlarge it (in a container, --shm-size), or lower object_store_memory"
            yield Finding("shared memory", name, "fail" if store else "warn", detail, fix)
        else:
            yield Finding("shared memory", name, "ok", f"{_size(shm)} free")
        for folder, amount in free.items():
            detail = f"{folder} has {_size(amount)} free"
            if amount < 10 * GIB:
                fix = "free some space" + ("" if folder == "/tmp" else ", or set data_dir to a larger disk")
                yield Finding("disk", name, "fail" if amount < GIB / 2 else "warn", detail, fix)
            else:
                yield Finding("disk", name, "ok", detail)
        memory = nodes.facts[name]["free_memory"]
        if memory is not None and memory < max(2 * GIB, nodes.facts[name]["memory"] / 10):
            fix = "see who holds it with `top`; Ray kills jobs when 95% is in use"
            yield Finding("memory", name, "warn", f"only {_size(memory)} of memory is free", fix)
        elif memory is not None:
            yield Finding("memory", name, "ok", f"{_size(memory)} free")


def limits(nodes: Nodes) -> Iterator[Finding]:
    """Only the hard limits count, since the supervisor raises each soft limit to the hard one."""
    for name in nodes.hosts:
        known = nodes.facts[name]
        if 0 <= known["open_files"] < OPEN_FILES:
            detail = f"a process may open {known['open_files']} files, and Ray wants {OPEN_FILES}"
            yield Finding("open files", name, "warn", detail, RAISE_LIMITS)
        else:
            yield Finding("open files", name, "ok", f"the limit is {known['open_files']}")
        most = known["processes"]
        if most is not None and most < PROCESSES:
            detail = f"this user may have {most} processes and threads, and Ray wants {PROCESSES}"
            fix = "have nproc raised in /etc/security/limits.d, or TasksMax for systemd's user slice"
            yield Finding("processes", name, "warn", detail, fix)
        else:
            yield Finding("processes", name, "ok", f"the limit is {most}" if most else "unlimited")
        if known["rdma"] and known["locked_memory"] >= 0:
            limit = _size(known["locked_memory"])
            detail = f"locked memory is limited to {limit}, and NCCL over RDMA needs no limit"
            yield Finding("locked memory", name, "warn", detail, RAISE_LIMITS)
        elif known["rdma"]:
            yield Finding("locked memory", name, "ok", "unlimited")


def logout(nodes: Nodes) -> Iterator[Finding]:
    for name in nodes.hosts:
        logind = nodes.facts[name]["logind"]
        if logind["kills"]:
            detail = "logind's KillUserProcesses will end Ray when the SSH login ends"
            yield Finding("logout", name, "fail", detail, "add this user to KillExcludeUsers in logind.conf")
        if logind["removes_ipc"]:
            detail = "logind's RemoveIPC will delete a job's shared memory when the last login ends"
            yield Finding("logout", name, "warn", detail, "run `loginctl enable-linger` there")
        if not any(logind.values()):
            yield Finding("logout", name, "ok", "logging out ends nothing")
