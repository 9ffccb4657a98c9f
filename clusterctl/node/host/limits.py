"""What this login may use of a node: less than all of it inside a Slurm allocation or a cgroup."""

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
    quotas = [*_cgroup("cpu", "cpu.max"), *_cgroup("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    shares = [math.ceil(quota / period) for quota, period in quotas]
    return min([len(os.sched_getaffinity(0)), *shares, *_slurm("CPUS_ON_NODE")])


def memory() -> int:
    sizes = [size for (size,) in _cgroup("memory", "memory.max") + _cgroup("memory", "memory.limit_in_bytes")]
    by_cpu = [each * count for each in _slurm("MEM_PER_CPU") for count in _slurm("CPUS_ON_NODE")]
    return min([physical_memory(), *sizes, *(mib << 20 for mib in _slurm("MEM_PER_NODE") or by_cpu)])


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def processes() -> int | None:
    """Returns the hard limit on this user's processes and threads, or None if there is none."""
    found = [resource.getrlimit(resource.RLIMIT_NPROC)[1], *(most for (most,) in _cgroup("pids", "pids.max"))]
    return min((limit for limit in found if limit >= 0), default=None)


def raise_soft(limit: int) -> None:
    """Raises a soft limit to the hard one."""
    hard = resource.getrlimit(limit)[1]
    with contextlib.suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(limit, (min(hard, 1 << 20) if limit == resource.RLIMIT_NOFILE else hard, hard))


def _slurm(name: str) -> list[int]:
    """Returns a variable of Slurm's, if it is set. The shell of `salloc` has some, but on a login node."""
    value = os.environ.get(f"SLURM_{name}", "") if "SLURMD_NODENAME" in os.environ else ""
    return [int(value)] if value.isdecimal() and int(value) else []


def _cgroup(controller: str, *names: str) -> list[list[int]]:
    """Returns the numbers in these files, for each cgroup from ours to the root that sets a limit in them."""
    found = []
    for line in file_io.contents(MEMBERSHIP).decode(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 names none
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError):
                words = " ".join((CGROUPS / controllers / group / name).read_text() for name in names).split()
                if words and all(word.isdecimal() for word in words):  # "max" and -1 mean no limit
                    found.append([int(word) for word in words])
    return found
