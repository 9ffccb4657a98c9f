"""Finds how many CPUs, bytes of memory and processes this user may use, given Slurm and cgroup limits."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from pathlib import Path

from ..files import file_io

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpus() -> int:
    """Returns the number of usable CPUs: the least that CPU affinity, cgroup quotas and Slurm allow."""
    quotas = [*_cgroup("cpu", "cpu.max"), *_cgroup("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    shares = [math.ceil(quota / period) for quota, period in quotas]
    return min([len(os.sched_getaffinity(0)), *shares, *_slurm("CPUS_ON_NODE")])


def memory() -> int:
    """Returns the usable memory in bytes: the least of the RAM, cgroup limits and Slurm's allocation."""
    cgroup_limits = _cgroup("memory", "memory.max") + _cgroup("memory", "memory.limit_in_bytes")
    sizes = [size for (size,) in cgroup_limits]

    slurm_mib = _slurm("MEM_PER_NODE")
    if not slurm_mib:
        slurm_mib = [per_cpu * count for per_cpu, count in zip(_slurm("MEM_PER_CPU"), _slurm("CPUS_ON_NODE"))]
    sizes += [mib << 20 for mib in slurm_mib]
    return min([physical_memory(), *sizes])


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def processes() -> int | None:
    """Returns the hard limit on this user's processes and threads, or None if there is none."""
    found = [resource.getrlimit(resource.RLIMIT_NPROC)[1]]
    found += [most for (most,) in _cgroup("pids", "pids.max")]
    return min((limit for limit in found if limit >= 0), default=None)


def raise_soft(limit: int) -> None:
    """Raises this process's soft resource limit to the hard limit. Open files are capped at 2**20."""
    hard = resource.getrlimit(limit)[1]
    soft = min(hard, 1 << 20) if limit == resource.RLIMIT_NOFILE else hard
    with contextlib.suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(limit, (soft, hard))


def _slurm(name: str) -> list[int]:
    """Returns the positive number in the variable SLURM_`name` as a list of one item, or else an empty list.

    The variables count only on a compute node. The shell of `salloc` has some too, but runs on a login node.
    """
    if "SLURMD_NODENAME" not in os.environ:
        return []
    value = os.environ.get(f"SLURM_{name}", "")
    return [int(value)] if value.isdecimal() and int(value) else []


def _cgroup(controller: str, *names: str) -> list[list[int]]:
    """Reads the limits in the cgroup files `names`, from this process's cgroup up to the root.

    Returns one list of numbers for each cgroup that sets a limit in these files.
    """
    found = []
    for line in file_io.contents(MEMBERSHIP).decode(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # cgroup v2 lists no controllers
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError):
                folder = CGROUPS / controllers / group
                words = " ".join((folder / name).read_text() for name in names).split()
                if words and all(word.isdecimal() for word in words):  # "max" and -1 mean no limit
                    found.append([int(word) for word in words])
    return found
