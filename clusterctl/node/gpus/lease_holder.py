"""Takes and releases one cluster's GPU leases and claims on this node. It runs as a Ray actor of the broker.

Separate keeper processes hold the leases open, so a new actor can continue after the last one died or froze.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from typing import Any, TypedDict

from .. import Refusal
from ..host import procs
from ..jobs import boot
from . import gpu_health, lease_keeper, leases
from .gpu_health import GpuHealth, GpuUser

# The intervals between two queries of the NVIDIA driver:
WAITING_SECONDS = 2  # while a job waits for GPUs
BUSY_SECONDS = 5  # while a job has processes on this node
IDLE_SECONDS = 120  # otherwise, so that plans follow a change of a GPU's compute mode


class LeaseRequest(TypedDict):
    """What the GPU broker asks of one node's lease holder.

    A GPU in neither `take` nor `release` is unchanged.
    """

    take: list[str]  # the GPUs to lease
    release: list[str]  # the GPUs whose leases to give up
    claim: list[str]  # the GPUs that a job is waiting for
    queued: int  # when that job began to wait
    oldest: float  # the greatest age in seconds that the driver's report may have
    ending: list[str]  # submissions; the answer says whether each still has a process on this node
    kill: list[str]  # submissions whose processes to kill


class LeaseHolder:
    """The Ray actor that manages one cluster's GPU leases on one node, and reports the GPUs' health.

    A GPU's ID is the one that Ray uses: its entry in the raylet's CUDA_VISIBLE_DEVICES, or else its index.
    """

    def __init__(self, cluster: str, count: int, sources: dict[str, str]) -> None:
        """Replaces any earlier lease holder. `sources` is the source code that `lease_keeper.start` needs."""
        self._holder = leases.holder_for(cluster)
        self._sources = sources
        self._listener = _take_over(self._holder)
        self._raylet = str(procs.identity(boot.raylet()))

        visible = procs.environment(boot.raylet()).get("CUDA_VISIBLE_DEVICES")
        all_ids = visible.split(",") if visible else [str(index) for index in range(count)]
        self._ids = all_ids[:count]
        # The name under which each GPU is leased. It becomes the UUID once the driver has reported that.
        self._names = {gpu: gpu for gpu in self._ids}
        self._kept: set[str] = set()  # the GPUs that have keeper processes
        self._claims: dict[str, socket.socket] = {}

        self._query_driver()
        self._thread = threading.Thread()
        self._busy_checked_at = time.monotonic()

    def update(self, request: LeaseRequest) -> dict[str, Any]:
        """Carries out the broker's request, and returns a report on all of this node's GPUs.

        The NVIDIA driver is queried in the background, so the report has the health from the last query.
        """
        self._query_driver_if_due(request["oldest"])
        names = self._names

        # Claims come first, so that no other cluster takes a GPU between the end of its lease and its claim.
        self._renew_claims(names, request["claim"], request["queued"])

        jobs = _jobs() if request["ending"] or request["kill"] else {}
        for submission in request["kill"]:
            procs.send(jobs.get(submission, ()), signal.SIGKILL)

        self._change_leases(names, request["take"], request["release"])
        return {
            "cards": self._describe_gpus(names),
            "holder": str(self._holder),
            "alive": {submission: submission in jobs for submission in request["ending"]},
            "age": time.monotonic() - self._queried_at,
            "computing": self._computing,
        }

    def _renew_claims(self, names: dict[str, str], gpus: list[str], queued: int) -> None:
        """Tells other clusters that a job waits for these GPUs, and drops the claims on all other GPUs."""
        claim = leases.GpuClaim(queued, self._holder)
        claims = {}
        for gpu in gpus:
            held = leases.claim(names[gpu], claim) or self._claims.get(gpu)
            if held:
                claims[gpu] = held
        self._claims = claims  # a socket that is no longer referenced closes, which ends its claim

    def _change_leases(self, names: dict[str, str], take: list[str], release: list[str]) -> None:
        """Leases the free GPUs in `take`, releases the GPUs in `release`, and adopts existing keepers."""
        holders, _ = leases.holders_and_claims()
        for gpu, name in names.items():
            is_ours = holders.get(leases.key(name)) == self._holder
            if is_ours and gpu not in self._kept and lease_keeper.exist(self._raylet, gpu):
                self._kept.add(gpu)

            if gpu in release and gpu in self._kept:
                lease_keeper.end(self._raylet, gpu)
                self._kept.remove(gpu)
            elif gpu in take:
                self._take(gpu, name)

    def _take(self, gpu: str, name: str) -> None:
        """Leases one GPU if it is free. The GPU stays unleased if its keeper processes cannot be started."""
        lease = leases.take(name, self._holder)
        if lease:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                lease_keeper.start(self._sources, self._raylet, gpu, lease)
                self._kept.add(gpu)

    def _describe_gpus(self, names: dict[str, str]) -> list[dict[str, Any]]:
        """Returns each GPU's lease holder, its health, and the oldest claim on it by another cluster."""
        holders, claims = leases.holders_and_claims()
        gpus = []
        for gpu, name in names.items():
            key = leases.key(name)
            holder = holders.get(key)
            is_ours = holder == self._holder and gpu in self._kept
            other_claims = [claim for claim in claims.get(key, []) if claim.holder != self._holder]
            oldest = min(other_claims, default=None)
            facts = {
                "id": gpu,
                "leased": is_ours,
                "holder": str(holder) if holder and not is_ours else "",
                "claim": (oldest.queued, str(oldest.holder)) if oldest else None,
            }
            gpus.append({**facts, **self._health[gpu]})
        return gpus

    def _query_driver_if_due(self, oldest: float) -> None:
        """Starts a background query of the NVIDIA driver if the last report is too old.

        `oldest` is the greatest age in seconds that the broker accepts, and is infinite if no job waits.
        """
        now = time.monotonic()
        is_due = oldest < math.inf and now - self._queried_at > min(oldest, WAITING_SECONDS)
        if not is_due and now - max(self._busy_checked_at, self._queried_at) > BUSY_SECONDS:
            is_due = bool(now - self._queried_at > IDLE_SECONDS or self._computing or _jobs())
            self._busy_checked_at = now

        if is_due and not self._thread.is_alive():
            self._thread = threading.Thread(target=self._query_driver, daemon=True)
            self._thread.start()

    def _query_driver(self) -> None:
        """Asks the NVIDIA driver for each GPU's UUID, health and processes, and stores the answers."""
        began = time.monotonic()
        names = dict(self._names)
        try:
            listed = gpu_health.read(models=True)
            health = {gpu: _health(gpu, listed) for gpu in self._ids}
            for gpu in self._ids:
                for match in _find(gpu, listed):
                    if match["uuid"]:
                        names[gpu] = match["uuid"]
        except Refusal as error:
            listed = []
            health = {gpu: {"fault": str(error), "stranger": ""} for gpu in self._ids}
        computing = _computing(self._ids, listed)

        self._names = names
        self._health = health
        self._computing = computing
        self._queried_at = began


def _jobs() -> dict[str, set[int]]:
    """Returns the PIDs of each of this cluster's jobs on this node, keyed by the job's submission ID."""
    return procs.jobs(os.environ.get(procs.MARK))


def _computing(ids: list[str], listed: list[GpuHealth]) -> list[tuple[str, str, int]]:
    """Returns the submission ID, the GPU and the PID of each job process that computes on a GPU.

    GPUs that Ray was not given are included, and are named by their index.
    """
    id_by_index = {}
    for gpu in ids:
        for match in _find(gpu, listed):
            id_by_index[match["index"]] = gpu

    jobs = _jobs() if any(health["users"] for health in listed) else {}
    found = []
    for health in listed:
        gpu = id_by_index.get(health["index"], str(health["index"]))
        for user in health["users"]:
            found += [
                (submission, gpu, user["pid"]) for submission in jobs if user["pid"] in jobs[submission]
            ]
    return found


def _take_over(holder: leases.Holder) -> socket.socket | None:
    """Kills this cluster's previous lease holder on this node, which might wake up and act on an old request.

    Returns the listening socket by which the next lease holder will find this process, or None if the
    socket's name could not be taken.
    """
    for _ in range(100):
        listener = leases.bind("holder", *holder)
        if listener:
            listener.listen(128)
            return listener

        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            connection.connect(leases.address("holder", *holder))
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, _ = struct.unpack("3i", peer)
            if uid != os.getuid() or not pid:
                break
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    return None


def _find(gpu: str, listed: list[GpuHealth]) -> list[GpuHealth]:
    """Returns the driver's entries that match Ray's ID of a GPU, which is an index or the start of a UUID."""
    return [health for health in listed if gpu == str(health["index"]) or health["uuid"].startswith(gpu)]


def _health(gpu: str, listed: list[GpuHealth]) -> dict[str, Any]:
    """Returns one GPU's fault, processes, compute mode and model, in the form that the broker reads.

    A GPU that the driver does not list may be a logical one that the inventory declares. It counts as
    healthy, unless some GPU has fallen off the PCI bus.
    """
    matches = _find(gpu, listed)
    lost = [health["index"] for health in listed if health["fault"] == gpu_health.LOST]
    if matches:
        fault = matches[0]["fault"]
    elif lost:
        fault = gpu_health.LOST
    else:
        fault = ""

    if (
        not fault and lost and gpu.isdigit() and int(gpu) > lost[0]
    ):  # CUDA numbers only the GPUs that it finds
        fault = f"GPU {lost[0]} is off the bus, so this number may now mean another GPU"

    users = []
    for match in matches:
        users += [_describe_process(user) for user in match["users"]]
    return {
        "fault": fault,
        "stranger": ", ".join(users),
        "exclusive": any(match.get("exclusive") for match in matches),
        "model": matches[0].get("model") if matches else None,
    }


def _describe_process(user: GpuUser) -> str:
    return f"{user['user']}'s process {user['pid']}" if user["pid"] else "a hidden process"
