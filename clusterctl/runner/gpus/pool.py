"""This cluster's cards in Ray: withholds and opens them, and keeps a lease holder on each node."""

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
from clusterctl.node.gpus.lease_holder import LeaseHolder, Orders
from clusterctl.node.host import procs
from clusterctl.runner import nodes
from clusterctl.runner.gpus.allocation import CardId, PoolCard, PoolNode
from clusterctl.runner.nodes import pinned, remote

CALL_SECONDS = 5  # for a node's answer, before the round goes on without it
FROZEN_SECONDS = 20  # a lease holder that has not answered for so long is replaced
START_SECONDS = 180  # the same for its first answer, before which it asks the driver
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
    node: PoolNode
    holder: Any = None  # a LeaseHolder
    started: float = 0
    call: Any = None  # of the holder, not yet answered. It gets no further orders until then
    called: float = 0
    deadline: float = 0  # for the holder's next answer
    withheld: dict[str, PlacementGroup] = field(default_factory=dict)  # by card
    unknown: list[PlacementGroup] = field(default_factory=list)  # each withholds a card, but which?
    probe: Any = None  # the task that finds that out for the first


class Pool:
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
        """Reads the live nodes, and what is free on them."""
        try:
            free = ray._private.state.available_resources_per_node()
        except AttributeError:  # without this private part of Ray, any card may be free
            free = None
        known = self._hosts
        self.nodes = []
        for found in (found for found in ray.nodes() if found["Alive"]):
            name = found["NodeID"]
            labels = found["Labels"]
            total = found["Resources"]
            facts = nodes.name_of(found), "node:__internal_head__" in total
            node = known[name].node if name in known else PoolNode(name, *facts, labels, total, {})
            node.free = total if free is None else free.get(name, {})
            self.nodes.append(node)
            if total.get("GPU") and name not in known:
                known[name] = _Host(node, unknown=self._inherited.pop(name, []))
                node.exposed = True
                self._start_holder(known[name])
        self.nodes.sort(key=lambda node: (not node.head, len(node.name), node.name))
        gone = [known.pop(name) for name in known.keys() - {node.id for node in self.nodes}]
        useless = [*self._inherited.values(), *([*host.withheld.values(), *host.unknown] for host in gone)]
        self._inherited = {}
        for group in itertools.chain(*useless):
            ray.util.remove_placement_group(group)

    def _start_holder(self, host: _Host) -> None:
        if host.holder:
            ray.kill(host.holder)
        actor = ray.remote(LeaseHolder).options(**pinned(host.node.id))
        host.holder = actor.remote(self._cluster, int(host.node.total["GPU"]), self._sources)
        host.call = None
        host.started = time.monotonic()
        host.deadline = host.started + START_SECONDS

    def withhold_idle(self, names: set[str]) -> None:
        """Withholds every card of these nodes that no process holds. Ray offers no way to pick one."""
        asked = [
            (host, _withholding_group(name))
            for name, host in self._hosts.items()
            if name in names
            for _ in range(min(int(host.node.free.get("GPU", 0)), self._open_count(host)))
        ]
        deadline = time.monotonic() + 1
        for host, group in asked:
            if group.wait(1 if time.monotonic() < deadline else 0.05):
                host.unknown.append(group)
            else:
                ray.util.remove_placement_group(group)
        self._identify()

    def _identify(self) -> None:
        """One task at a time on each node, so that one worker process serves them all."""
        deadline = time.monotonic() + CALL_SECONDS
        while (
            hosts := [host for host in self._hosts.values() if host.unknown]
        ) and time.monotonic() < deadline:
            for host in hosts:
                where = PlacementGroupSchedulingStrategy(host.unknown[0])
                host.probe = host.probe or self._probe.options(scheduling_strategy=where).remote()
            done, _ = ray.wait([host.probe for host in hosts], timeout=1)
            for host in (host for host in hosts if host.probe in done):
                try:
                    card = ray.get(host.probe)
                    host.withheld[card] = host.unknown.pop(0)
                except ray.exceptions.RayError:  # the last broker may have been removing it as it died
                    if ray.util.placement_group_table(host.unknown[0])["state"] == "REMOVED":
                        host.unknown.pop(0)
                host.probe = None
        for host in self._hosts.values():
            for card in host.node.cards:
                card.open = card.id not in host.withheld

    def lease(
        self,
        owned: set[CardId],
        claimed: set[CardId],
        since: int,
        oldest: float,
        ending: list[str],
        kill: list[str],
    ) -> None:
        """Leases the `owned` cards and all open ones, gives up the rest, and reads the state of each.

        A node whose report from the driver is more than `oldest` seconds old counts as silent. The nodes say
        which of the submissions `ending` have processes, and kill those of `kill`.
        """
        self._identify()
        asked = {name: host for name, host in self._hosts.items() if not host.call}
        for name, host in asked.items():
            mine = {card for node, card in owned if node == name}
            opened = {card.id for card in host.node.cards if card.open and not host.unknown}
            take = sorted(mine | opened)
            release = sorted(host.withheld.keys() - mine)
            claim = [card for node, card in claimed if node == name]
            orders = Orders(
                take=take, release=release, claim=claim, queued=since, oldest=oldest, ending=ending, kill=kill
            )
            host.call = remote(host.holder, LeaseHolder.update)(orders)
            host.called = time.monotonic()
        ray.wait([host.call for host in asked.values()], num_returns=len(asked), timeout=CALL_SECONDS)
        for host in self._hosts.values():
            node = host.node
            answer = self._answer(host)
            if answer:
                node.cards = [
                    PoolCard(**card, open=card["id"] not in host.withheld) for card in answer["cards"]
                ]
                node.age = answer["age"] + time.monotonic() - host.called
                node.computing, self.name = answer["computing"], answer["holder"]
            else:
                node.age = math.inf
            node.alive = answer.get("alive", {})
            node.silent = not answer or answer["age"] > oldest or bool(host.unknown)
            node.exposed = self._open_count(host) > sum(card.open and card.leased for card in node.cards)

    def _answer(self, host: _Host) -> dict[str, Any]:
        """Returns {} if the holder gave none, and replaces it if it is dead or frozen."""
        now = time.monotonic()
        try:
            answer: dict[str, Any] = ray.get(host.call, timeout=0)
        except ray.exceptions.RayError as error:
            host.call = host.call if isinstance(error, ray.exceptions.GetTimeoutError) else None
            died = isinstance(error, ray.exceptions.ActorDiedError)
            if now > (host.started + RESTART_SECONDS if died else host.deadline):
                print(f"replacing {host.node.name}'s lease holder: {nodes.cause(error)}", flush=True)
                self._start_holder(host)
            return {}
        host.call = None
        host.deadline = now + FROZEN_SECONDS
        return answer

    def open(self, wanted: set[CardId]) -> None:
        """Lets Ray give out those of these cards that are leased."""
        for name, host in self._hosts.items():
            for card in host.node.cards:
                if (name, card.id) in wanted and card.leased and not card.open:
                    ray.util.remove_placement_group(host.withheld.pop(card.id))
                    card.open = True

    def _open_count(self, host: _Host) -> int:
        return int(host.node.total["GPU"]) - len(host.withheld) - len(host.unknown)

    def has_driver(self, submission: str) -> bool:
        """Returns whether a process of this job has connected to Ray."""
        try:
            return bool(_gcs().get_all_job_info(job_or_submission_id=submission, timeout=CALL_SECONDS))
        except (AttributeError, TypeError):  # a private part of Ray
            return True

    def lacks_cards(self) -> bool:
        """Returns whether a task, an actor or a placement group waits for more cards than are open."""
        try:
            from ray.autoscaler.v2.sdk import get_cluster_resource_state

            state = get_cluster_resource_state(_gcs())
            alone = [waiting.request for waiting in state.pending_resource_requests]
            grouped = [one for group in state.pending_gang_resource_requests for one in group.requests]
        except (ImportError, AttributeError):  # a private part of Ray
            return False
        most = max(node.free.get("GPU", 0) for node in self.nodes)
        needs = [(one.resources_bundle.get("GPU", 0), 0 if one.label_selectors else most) for one in alone]
        needs += [(one.resources_bundle.get("GPU", 0), 0) for one in grouped]
        return any(need > idle for need, idle in needs)


def _gcs() -> Any:
    return ray._private.worker.global_worker.gcs_client


def _withholding_group(node: str) -> PlacementGroup:
    name = protocol.WITHHELD + os.urandom(6).hex()
    where = [{"ray.io/node-id": node}]
    return ray.util.placement_group([{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=where)


def _earlier_groups() -> dict[str, list[PlacementGroup]]:
    """Returns the groups that earlier brokers have left, by node; under "", those that hold no card."""
    found: dict[str, list[PlacementGroup]] = {}
    for key, facts in ray.util.placement_group_table().items():
        if facts["name"].startswith(protocol.WITHHELD) and facts["state"] != "REMOVED":
            node = facts["bundles_to_node_id"][0] if facts["state"] == "CREATED" else ""
            found.setdefault(node, []).append(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(key))))
    return found
