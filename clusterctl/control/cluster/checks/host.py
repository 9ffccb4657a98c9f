"""Checks each node's free disk space and memory, its resource limits, and that logging out
does not end Ray.
"""

from collections.abc import Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes

GIB = 1 << 30
OPEN_FILES = 8192
PROCESSES = 4096
RAISE_LIMITS = "raise it with `clusterctl play limits`, or in /etc/security/limits.d"


def _size(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB" if amount >= GIB else f"{amount / 2**20:.0f} MiB"


def free_space(nodes: Nodes) -> Iterator[Finding]:
    """Checks each node's free shared memory, disk space and memory."""
    for name in nodes.hosts:
        yield _shared_memory(nodes, name)
        yield from _disks(nodes, name)
        yield from _memory(nodes, name)


def _shared_memory(nodes: Nodes, name: str) -> Finding:
    """Checks that /dev/shm has room for Ray's object store, unless Ray already runs on the node."""
    free = nodes.facts[name]["free"]["/dev/shm"]
    declared = nodes.inventory.nodes[name].object_store_memory
    needed = declared or 2 * GIB
    if nodes.running(name) or free >= needed:
        return Finding("shared memory", name, "ok", f"{_size(free)} free")

    detail = f"/dev/shm has {_size(free)} free, and Ray's object store wants {_size(needed)}"
    fix = "enlarge it (in a container, --shm-size), or lower object_store_memory"
    return Finding("shared memory", name, "fail" if declared else "warn", detail, fix)


def _disks(nodes: Nodes, name: str) -> Iterator[Finding]:
    """Checks the free space of each folder that the cluster writes to on the node."""
    for folder, free in nodes.facts[name]["free"].items():
        if folder == "/dev/shm":
            continue

        detail = f"{folder} has {_size(free)} free"
        if free >= 10 * GIB:
            yield Finding("disk", name, "ok", detail)
            continue

        fix = "free some space"
        if folder != "/tmp":
            fix += ", or set data_dir to a larger disk"
        yield Finding("disk", name, "fail" if free < GIB / 2 else "warn", detail, fix)


def _memory(nodes: Nodes, name: str) -> Iterator[Finding]:
    """Warns if less than 2 GiB, or less than a tenth, of the node's memory is free."""
    free = nodes.facts[name]["free_memory"]
    if free is None:
        return

    if free < max(2 * GIB, nodes.facts[name]["memory"] / 10):
        fix = "see which processes use it with `top`; Ray kills jobs when 95% is in use"
        yield Finding("memory", name, "warn", f"only {_size(free)} of memory is free", fix)
    else:
        yield Finding("memory", name, "ok", f"{_size(free)} free")


def limits(nodes: Nodes) -> Iterator[Finding]:
    """Checks each node's limits on open files, processes and locked memory.

    Only the hard limits count, since the node's supervisor raises each soft limit to the hard limit.
    """
    for name in nodes.hosts:
        known = nodes.facts[name]
        if 0 <= known["open_files"] < OPEN_FILES:
            detail = f"a process may open {known['open_files']} files, and Ray wants {OPEN_FILES}"
            yield Finding("open files", name, "warn", detail, RAISE_LIMITS)
        else:
            yield Finding("open files", name, "ok", f"the limit is {known['open_files']}")

        max_processes = known["processes"]
        if max_processes is not None and max_processes < PROCESSES:
            detail = f"this user's limit is {max_processes} processes and threads; Ray needs {PROCESSES}"
            fix = "have nproc raised in /etc/security/limits.d, or TasksMax for systemd's user slice"
            yield Finding("processes", name, "warn", detail, fix)
        else:
            detail = f"the limit is {max_processes}" if max_processes else "unlimited"
            yield Finding("processes", name, "ok", detail)

        if known["rdma"] and known["locked_memory"] >= 0:
            limit = _size(known["locked_memory"])
            detail = f"locked memory is limited to {limit}, and NCCL over RDMA needs no limit"
            yield Finding("locked memory", name, "warn", detail, RAISE_LIMITS)
        elif known["rdma"]:
            yield Finding("locked memory", name, "ok", "unlimited")


def logout(nodes: Nodes) -> Iterator[Finding]:
    """Checks that systemd-logind neither kills Ray nor deletes its shared memory when the user logs out."""
    for name in nodes.hosts:
        logind = nodes.facts[name]["logind"]
        if logind["kills"]:
            detail = "logind's KillUserProcesses will end Ray when the SSH login ends"
            yield Finding("logout", name, "fail", detail, "add this user to KillExcludeUsers in logind.conf")
        if logind["removes_ipc"]:
            detail = "logind's RemoveIPC will delete a job's shared memory when the last login ends"
            yield Finding("logout", name, "warn", detail, "run `loginctl enable-linger` there")
        if not any(logind.values()):
            yield Finding("logout", name, "ok", "logging out does not affect Ray or its jobs")
