"""Controls this cluster's GPUs in Ray: withholds and opens them, and keeps a lease holder on each node."""

import inspect
import itertools
import math
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl import node as node_package
from clusterctl.common.runfolder import protocol
from clusterctl.node import loader
from clusterctl.node.gpus import lease_keeper
from clusterctl.node.gpus.lease_holder import LeaseHolder, LeaseRequest
from clusterctl.node.host import procs
from clusterctl.runner import nodes
from clusterctl.runner.gpus.allocation import GpuId, PoolGpu, PoolNode
from clusterctl.runner.nodes import pinned, remote

CALL_SECONDS = 5  # for a node's answer, before the round goes on without it
FROZEN_SECONDS = 20  # a lease holder that has not answered for so long is replaced
START_SECONDS = 180  # the limit for a holder's first answer, which needs a report from the GPU driver
RESTART_SECONDS = 2  # between the starts of holders that die


def _keeper_sources() -> dict[str, str]:
    """Returns the files that a lease keeper imports, by their paths in clusterctl/node."""
    modules = [loader, procs, lease_keeper]
    packages = [sys.modules[module.__name__.rpartition(".")[0]] for module in modules]
    root = Path(node_package.__file__).parent
    return {
        Path(inspect.getfile(module)).relative_to(root).as_posix(): inspect.getsource(module)
        for module in modules + packages
    }


@dataclass
class _Host:
    """The broker's record of one node with GPUs.

    It has the actor that takes the node's GPU leases, and the placement groups that reserve its unleased
    GPUs, so that Ray gives those to no job.
    """

    node: PoolNode
    holder: Any = None  # a LeaseHolder
    started: float = 0
    call: Any = None  # of the holder, not yet answered. It gets no further orders until then
    called: float = 0
    deadline: float = 0  # for the holder's next answer
    withheld: dict[str, PlacementGroup] = field(default_factory=dict)  # by the GPU's ID
    # The groups that each withhold a GPU whose ID is not yet known.
    unknown: list[PlacementGroup] = field(default_factory=list)
    probe: Any = None  # the task that asks for the GPU's ID in the first of the `unknown` groups


class Pool:
    """The broker's access to Ray and to the lease holders. All of the broker's I/O with nodes is here."""

    def __init__(self, cluster: str) -> None:
        nodes.connect()
        self._cluster = cluster
        self._hosts = dict[str, _Host]()
        self._probe = ray.remote(num_cpus=0, num_gpus=1, max_calls=0, max_retries=0)(
            lambda: str(ray.get_gpu_ids()[0])
        )
        self.nodes: list[PoolNode] = []
        self.name = ""  # as other clusters know this one
        self._sources = _keeper_sources()
        self._inherited = _earlier_groups()

    def refresh(self) -> None:
        """Reads the live nodes and their free resources from Ray, and takes in new nodes with GPUs."""
        try:
            free = ray._private.state.available_resources_per_node()
        except AttributeError:  # without this private part of Ray, any GPU may be free
            free = None

        self.nodes = []
        for ray_node in ray.nodes():
            if not ray_node["Alive"]:
                continue

            node_id = ray_node["NodeID"]
            total = ray_node["Resources"]
            if node_id in self._hosts:
                node = self._hosts[node_id].node
            else:
                is_head = nodes.HEAD in total
                node = PoolNode(node_id, nodes.name_of(ray_node), is_head, ray_node["Labels"], total, {})
            node.free = total if free is None else free.get(node_id, {})
            self.nodes.append(node)

            if total.get("GPU") and node_id not in self._hosts:
                self._hosts[node_id] = _Host(node, unknown=self._inherited.pop(node_id, []))
                node.exposed = True
                self._start_holder(self._hosts[node_id])

        self.nodes.sort(key=lambda node: (not node.head, len(node.name), node.name))
        self._forget_lost_nodes()

    def _forget_lost_nodes(self) -> None:
        """Forgets the nodes that are gone, and removes the placement groups that belong to no live node."""
        useless = list(itertools.chain(*self._inherited.values()))
        self._inherited = {}

        for node_id in self._hosts.keys() - {node.id for node in self.nodes}:
            host = self._hosts.pop(node_id)
            useless += host.withheld.values()
            useless += host.unknown

        for group in useless:
            ray.util.remove_placement_group(group)

    def _start_holder(self, host: _Host) -> None:
        """Starts the node's lease holder actor, after killing the earlier one if there is one."""
        if host.holder:
            ray.kill(host.holder)
        actor = ray.remote(LeaseHolder).options(**pinned(host.node.id))
        host.holder = actor.remote(self._cluster, int(host.node.total["GPU"]), self._sources)
        host.call = None
        host.started = time.monotonic()
        host.deadline = host.started + START_SECONDS

    def withhold_idle(self, names: set[str]) -> None:
        """Withholds every idle GPU on the nodes with these IDs. Ray cannot reserve one given GPU."""
        asked = []
        for node_id, host in self._hosts.items():
            if node_id in names:
                idle_count = min(int(host.node.free.get("GPU", 0)), self._open_count(host))
                asked += [(host, _withholding_group(node_id)) for _ in range(idle_count)]

        deadline = time.monotonic() + 1
        for host, group in asked:
            if group.wait(1 if time.monotonic() < deadline else 0.05):
                host.unknown.append(group)
            else:
                ray.util.remove_placement_group(group)
        self._identify()

    def _identify(self) -> None:
        """Finds out which GPU each new placement group withholds, by running a task in the group.

        Each node runs one such task at a time, so that one worker process serves them all.
        """
        deadline = time.monotonic() + CALL_SECONDS
        while True:
            hosts = [host for host in self._hosts.values() if host.unknown]
            if not hosts or time.monotonic() >= deadline:
                break

            for host in hosts:
                where = PlacementGroupSchedulingStrategy(host.unknown[0])
                if not host.probe:
                    host.probe = self._probe.options(scheduling_strategy=where).remote()

            done, _ = ray.wait([host.probe for host in hosts], timeout=1)
            for host in hosts:
                if host.probe not in done:
                    continue
                try:
                    gpu = ray.get(host.probe)
                    host.withheld[gpu] = host.unknown.pop(0)
                except ray.exceptions.RayError:  # the last broker may have been removing it as it died
                    if ray.util.placement_group_table(host.unknown[0])["state"] == "REMOVED":
                        host.unknown.pop(0)
                host.probe = None
        for host in self._hosts.values():
            for gpu in host.node.gpus:
                gpu.open = gpu.id not in host.withheld

    def lease(
        self,
        owned: set[GpuId],
        claimed: set[GpuId],
        since: int,
        oldest: float,
        ending: list[str],
        kill: list[str],
    ) -> None:
        """Leases the `owned` GPUs and all open GPUs, releases the rest, and reads the state of every GPU.

        The `claimed` GPUs are claimed for a job that queued at `since`, in milliseconds. A node whose report
        from the GPU driver is more than `oldest` seconds old counts as silent. The nodes report which of the
        submissions in `ending` still have processes, and kill the processes of those in `kill`.
        """
        self._identify()
        asked = {name: host for name, host in self._hosts.items() if not host.call}
        for name, host in asked.items():
            mine = {gpu for node, gpu in owned if node == name}
            opened = {gpu.id for gpu in host.node.gpus if gpu.open and not host.unknown}
            take = sorted(mine | opened)
            release = sorted(host.withheld.keys() - mine)
            claim = [gpu for node, gpu in claimed if node == name]
            orders = LeaseRequest(
                take=take, release=release, claim=claim, queued=since, oldest=oldest, ending=ending, kill=kill
            )
            host.call = remote(host.holder, LeaseHolder.update)(orders)
            host.called = time.monotonic()

        ray.wait([host.call for host in asked.values()], num_returns=len(asked), timeout=CALL_SECONDS)
        for host in self._hosts.values():
            node = host.node
            answer = self._answer(host)
            if answer:
                node.gpus = [PoolGpu(**gpu, open=gpu["id"] not in host.withheld) for gpu in answer["cards"]]
                node.age = answer["age"] + time.monotonic() - host.called
                node.computing = answer["computing"]
                self.name = answer["holder"]
            else:
                node.age = math.inf
            node.alive = answer.get("alive", {})
            node.silent = not answer or answer["age"] > oldest or bool(host.unknown)
            node.exposed = self._open_count(host) > sum(gpu.open and gpu.leased for gpu in node.gpus)

    def _answer(self, host: _Host) -> dict[str, Any]:
        """Returns the reply of a node's lease holder, or {} if there is none. Replaces a dead or frozen
        holder.
        """
        now = time.monotonic()
        try:
            answer: dict[str, Any] = ray.get(host.call, timeout=0)
        except ray.exceptions.RayError as error:
            if not isinstance(error, ray.exceptions.GetTimeoutError):
                host.call = None
            died = isinstance(error, ray.exceptions.ActorDiedError)
            replace_at = host.started + RESTART_SECONDS if died else host.deadline
            if now > replace_at:
                print(f"replacing {host.node.name}'s lease holder: {nodes.cause(error)}", flush=True)
                self._start_holder(host)
            return {}
        host.call = None
        host.deadline = now + FROZEN_SECONDS
        return answer

    def open(self, wanted: set[GpuId]) -> None:
        """Lets Ray give out the `wanted` GPUs, as far as they are leased."""
        for name, host in self._hosts.items():
            for gpu in host.node.gpus:
                if (name, gpu.id) in wanted and gpu.leased and not gpu.open:
                    ray.util.remove_placement_group(host.withheld.pop(gpu.id))
                    gpu.open = True

    def _open_count(self, host: _Host) -> int:
        """Returns how many of the node's GPUs are not withheld from Ray."""
        return int(host.node.total["GPU"]) - len(host.withheld) - len(host.unknown)

    def has_driver(self, submission: str) -> bool:
        """Returns whether a process of this job has connected to Ray."""
        try:
            return bool(_gcs().get_all_job_info(job_or_submission_id=submission, timeout=CALL_SECONDS))
        except (AttributeError, TypeError):  # a private part of Ray
            return True

    def lacks_gpus(self) -> bool:
        """Returns whether a task, an actor or a placement group waits in Ray for more GPUs than are open."""
        try:
            from ray.autoscaler.v2.sdk import get_cluster_resource_state

            state = get_cluster_resource_state(_gcs())
            alone = [waiting.request for waiting in state.pending_resource_requests]
            grouped = [request for gang in state.pending_gang_resource_requests for request in gang.requests]
        except (ImportError, AttributeError):  # a private part of Ray
            return False

        most_idle = max(node.free.get("GPU", 0) for node in self.nodes)
        for request in alone:
            usable = 0 if request.label_selectors else most_idle
            if request.resources_bundle.get("GPU", 0) > usable:
                return True
        return any(request.resources_bundle.get("GPU", 0) > 0 for request in grouped)


def _gcs() -> Any:
    """Returns this process's client of Ray's global control service, which is a private part of Ray."""
    return ray._private.worker.global_worker.gcs_client


def _withholding_group(node: str) -> PlacementGroup:
    """Creates a detached placement group that reserves one GPU on the node, so that no job can get it."""
    name = protocol.WITHHELD + os.urandom(6).hex()
    where = [{"ray.io/node-id": node}]
    return ray.util.placement_group([{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=where)


def _earlier_groups() -> dict[str, list[PlacementGroup]]:
    """Returns the withholding placement groups that earlier brokers have left, by node ID.

    The groups that hold no GPU are listed under "".
    """
    found: dict[str, list[PlacementGroup]] = {}
    for key, facts in ray.util.placement_group_table().items():
        if facts["name"].startswith(protocol.WITHHELD) and facts["state"] != "REMOVED":
            node = facts["bundles_to_node_id"][0] if facts["state"] == "CREATED" else ""
            found.setdefault(node, []).append(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(key))))
    return found
