"""Finds the jobs that compute on a GPU which they have not leased. This module does no I/O."""

from collections.abc import Callable, Iterator

from clusterctl.runner.gpus.allocation import GpuId, PoolGpu, PoolNode, Shares

DOUBT_SECONDS = 3  # a process is reported only if it is still on the wrong GPU after so long
MEMORY_SECONDS = 60  # how long a finding is kept, so that the job's runner can read it


class Patrol:
    """Tracks the jobs that use a GPU without a lease, and keeps an error message for each of them."""

    def __init__(self) -> None:
        self.guilty: dict[str, str] = {}  # the message, by submission
        self._found_at: dict[str, float] = {}
        self._suspected_at: dict[tuple[str, GpuId], float] = {}

    def look(
        self, nodes: list[PoolNode], shares: dict[str, Shares], uses_ray: Callable[[str], bool], now: float
    ) -> None:
        """Updates the findings from the nodes' latest reports.

        `shares` holds the GPUs that were granted to each submission.
        """
        before = self._suspected_at
        self._suspected_at = {}
        for job, node, name, pid in _suspects(nodes, shares, uses_ray):
            suspect = (job, (node.id, name))
            since = before.get(suspect, now)
            self._suspected_at[suspect] = since

            reported_at = now - node.age
            if reported_at > since + DOUBT_SECONDS:
                gpu = _find_gpu(node, name)
                whose = f" ({gpu.holder} has)" if gpu and gpu.holder else ""
                where = f"{node.name}'s GPU {name}, which it has not leased{whose}"
                self.guilty.setdefault(job, f"its process {pid} was computing on {where}")
                self._found_at[job] = now

        self._found_at = {
            job: found_at for job, found_at in self._found_at.items() if now - found_at < MEMORY_SECONDS
        }
        self.guilty = {job: self.guilty[job] for job in self._found_at}


def _find_gpu(node: PoolNode, name: str) -> PoolGpu | None:
    return next((gpu for gpu in node.gpus if gpu.id == name), None)


def _suspects(
    nodes: list[PoolNode], shares: dict[str, Shares], uses_ray: Callable[[str], bool]
) -> Iterator[tuple[str, PoolNode, str, int]]:
    """Yields the job, the node, the GPU and the PID of each process that seems to use a GPU without right.

    Ray may give a job any open GPU, not only those granted to the job. So on an open GPU, a job is suspect
    only if it uses more GPUs than it was granted, and crowds a job that keeps to its own grant.
    """
    used: dict[str, set[GpuId]] = {}
    for node in nodes:
        for job, name, _ in node.computing:
            used.setdefault(job, set()).add((node.id, name))

    within_grant = {job for job, gpus in used.items() if len(gpus) <= len(shares.get(job, ()))}
    with_whole_gpus = {job for job in within_grant if min(shares[job].values()) >= 1}

    for node in nodes:
        for job, name, pid in node.computing:
            gpu_id = (node.id, name)
            if gpu_id in shares.get(job, ()):
                continue

            gpu = _find_gpu(node, name)
            ray_may_assign_it = gpu and gpu.open and gpu.leased
            crowds = job not in within_grant and any(gpu_id in used[other] for other in with_whole_gpus)
            if not ray_may_assign_it or crowds or not uses_ray(job):
                yield job, node, name, pid
