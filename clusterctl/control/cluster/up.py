"""Implements `up`, which starts, restarts and stops nodes until the cluster matches the inventory."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.cluster import (
    doctor,
    gpu_guard,
    heads,
    network,
    prestarted,
    reconcile,
    spec,
    succession,
)
from clusterctl.control.cluster.access import head_api
from clusterctl.control.cluster.checks import links
from clusterctl.control.cluster.nodes import Nodes, provide_runtimes
from clusterctl.control.cluster.start_limit import StartLimiter
from clusterctl.control.cluster.status import ALIVE, Status, ask, entries_of
from clusterctl.control.ray import temp_space
from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.ssh.diagnose import Unreachable
from clusterctl.control.ssh.fleet import Fleet, failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.host import autostart, net
from clusterctl.node.records import NodeSpec
from clusterctl.node.runs import accounts

TIMEOUT_SECONDS = 300
LISTING_SECONDS = 90  # for Ray's list to catch up with nodes that are healthy, or gone
Specs = dict[str, NodeSpec]
Start = Callable[[Host], object]


class _Head(NamedTuple):
    """The Ray API of the head, and the address at which workers join it."""

    api: RayApi
    ip: str
    port: int


def up(inventory: Inventory, fleet: Fleet, timeout: float = TIMEOUT_SECONDS, force: bool = False) -> Status:
    """Makes the cluster match the inventory, and returns its status.

    If only some workers fail, the other nodes keep running and `Incomplete` is raised.
    """
    nodes = Nodes.connect(inventory, fleet)
    nodes.gather_brief()
    reconcile.check_removals(nodes, force)
    api = prestarted.await_head(inventory, fleet, timeout) if inventory.cluster.address else None
    _inspect(nodes)
    _check(nodes)
    specs = _specs(nodes, api)

    # Stop what no longer matches the inventory.
    succession.settle(nodes, force)
    busy = reconcile.busy(nodes)
    reconcile.restart_changed(nodes, specs, busy)

    # Start the head and the workers.
    limiter = StartLimiter(nodes)
    head = _start_head(nodes, specs, api)
    start = partial(_start_worker, specs, head)
    first_workers = [name for name in nodes.hosts if name != inventory.head and name not in limiter.later]
    nodes.each(start, first_workers)
    reconcile.drain_removed(nodes, busy)
    _await_healthy(nodes, head, timeout, limiter, start)

    _arrange_boot(nodes)
    network.record_speeds(nodes, {})
    nodes.each(partial(_close_earlier, inventory))
    return _await_listed(nodes, head, timeout)


def _close_earlier(inventory: Inventory, host: Host) -> None:
    """Restricts access to the folders that an earlier release left readable to other users on a node."""
    base = inventory.cluster.storage or inventory.data_dir(host.name)
    host.remote(accounts.close_earlier)(base, inventory.cluster.run_readers)


def _inspect(nodes: Nodes) -> None:
    """Builds the nodes' runtimes, gathers their facts and chooses their IPs.

    Nodes that work for another cluster of the same name are dropped.
    """
    nodes.gather_facts(provide_runtimes(nodes))
    for name in heads.foreign(nodes):
        nodes.drop(name, Error(heads.foreign_advice(nodes, name)))
    for name, ip in network.choose_ips(nodes).items():
        console.say(f"{name}: using {ip} on {nodes.interface_name(name)}")


def _check(nodes: Nodes) -> None:
    """Checks the nodes, and drops those on which Ray would hang or fail.

    If any node is about to start, it also runs the checks that only print warnings.
    """
    starting = not all(nodes.running(name) for name in nodes.hosts)
    checks = list(doctor.BLOCKING)
    if starting and len(nodes.hosts) > 1:
        checks.append(links.quick)

    for check in checks:
        for finding in list(check(nodes)):
            if finding.level == "fail":
                nodes.drop(finding.node, Error(str(finding)))
    _require_head(nodes)

    if starting:
        problems = [finding for finding in doctor.quick(nodes) if finding.level != "ok"]
        for names, finding in doctor.fold(problems):
            console.warn(f"{names}: {finding}")
        _require_head(nodes)


def _require_head(nodes: Nodes) -> None:
    """Raises an error that lists all failures if the head has failed."""
    if nodes.inventory.head in nodes.failures:
        raise failed(nodes.failures, f"the head {nodes.inventory.head} failed, so the cluster is not up:")


def _specs(nodes: Nodes, api: RayApi | None) -> Specs:
    """Returns the settings with which each node's Ray should run.

    `api` is given if clusterctl does not start the head.
    """
    inventory = nodes.with_chosen_gpus()
    if api:
        head_ip = next(node.ip for node in api.nodes() if node.head and node.alive)
    else:
        head_ip = nodes.ips[inventory.head]

    specs = {}
    for name in nodes.hosts:
        interface = str(nodes.interface_name(name))
        found = spec.node_spec(inventory, name, nodes.ips[name], interface, nodes.runtimes[name], head_ip)
        specs[name] = found | {"port": inventory.cluster.port or 0}
    nodes.ips.setdefault(inventory.head, head_ip)
    return specs


def _start_head(nodes: Nodes, specs: Specs, api: RayApi | None) -> _Head:
    """Starts Ray on the head if clusterctl manages it, and returns the head's API and address.

    It does not wait until the head is healthy, so that the workers can start meanwhile.
    """
    name = nodes.inventory.head
    starting = [node for node in nodes.hosts if not nodes.running(node)]
    if starting:
        console.say(f"Starting Ray on {', '.join(starting)}")
    if api:
        return _Head(api, nodes.ips[name], nodes.inventory.cluster.port or spec.DEFAULT_PORT)

    states = nodes.each(lambda host: host.remote(service.start)(specs[name], None), [name])
    _require_head(nodes)
    chosen = states[name]["spec"]
    return _Head(head_api(nodes.hosts[name], states[name]), chosen["head_ip"], chosen["port"])


def _start_worker(specs: Specs, head: _Head, host: Host) -> None:
    worker_spec = specs[host.name] | {"head_ip": head.ip, "port": head.port}
    host.remote(service.start)(worker_spec, head.api.token)


def _await_healthy(nodes: Nodes, head: _Head, timeout: float, limiter: StartLimiter, start: Start) -> None:
    """Waits until Ray is healthy on the head and then on each worker, and drops the nodes that fail.

    Workers that the limiter held back are started here. If the head fails, the newly started workers are
    stopped again.
    """

    def wait_until_healthy(host: Host) -> None:
        state = host.remote(service.wait, wait=timeout + 30)(nodes.cluster, timeout)
        if state["phase"] != "healthy":
            cause = state.get("cause") or f"it is {state['phase']} after {timeout:g} s"
            log = f"\nThe end of {state['log_path']}:\n{state['log']}" if state.get("log") else ""
            raise Error(f"Ray did not start: {cause}{log}")

    def join_head(host: Host) -> None:
        """Checks that a worker can reach the head, starts its Ray if it was held back, and
        waits until it is healthy.
        """
        target = {"ip": head.ip, "port": head.port, "greeting": None}
        error = host.remote(net.dial)([target], network.DIAL_SECONDS)[0].get("error")
        if error:
            if not nodes.running(host.name):
                host.remote(service.stop)(nodes.cluster)
            raise Error(f"it cannot reach the head at {head.ip}:{head.port} ({error}); {links.OPEN_UP}")

        if nodes.running(host.name):
            # With a full /tmp, Ray cannot start again, and its supervisor cannot record that.
            temp_space.require(host, host.name)
        with limiter.turn(host.name):
            if host.name in limiter.later:
                start(host)
            wait_until_healthy(host)

    nodes.each(wait_until_healthy, [nodes.inventory.head])
    if nodes.inventory.head in nodes.failures:
        started = [name for name in nodes.hosts if not nodes.running(name)]
        nodes.each(lambda host: host.remote(service.stop)(nodes.cluster), started)
    _require_head(nodes)
    nodes.each(join_head, [name for name in nodes.hosts if name != nodes.inventory.head])


def _arrange_boot(nodes: Nodes) -> None:
    """Installs or removes each node's entry for starting at boot, to match cluster.start_at_boot."""
    wanted = nodes.inventory.cluster.start_at_boot
    changing = [name for name in nodes.hosts if nodes.facts[name]["starts_at_boot"] != wanted]
    change = autostart.install if wanted else autostart.remove
    for name, means in nodes.each(lambda host: host.remote(change)(nodes.cluster), changing).items():
        if wanted:
            console.say(f"{name}: starts at boot, by {means}")
        else:
            console.say(f"{name}: no longer starts at boot")


def _await_listed(nodes: Nodes, head: _Head, timeout: float) -> Status:
    """Waits until Ray lists each node as alive exactly once, starts the GPU broker, and returns the status.

    A restarted node is briefly listed twice. For a prestarted node that has not joined, the command to run is
    printed.
    """
    inventory = nodes.inventory
    api = head.api
    prestarted_nodes = [name for name, node in inventory.nodes.items() if node.prestarted]
    began = time.monotonic()
    instructed = False
    while True:
        listed = api.nodes()
        live_entries = {}
        for name in inventory.nodes:
            live_entries[name] = sum(entry.alive for entry in entries_of(inventory, name, listed))
        waited = time.monotonic() - began

        absent = [name for name in prestarted_nodes if not live_entries[name]]
        if not instructed:
            for name in absent:
                prestarted.instruct(inventory, name, head.port, head.ip, bool(api.token), timeout)
            instructed = True

        list_is_behind = any(live_entries[name] != 1 for name in nodes.hosts)
        wait_for_list = list_is_behind and waited < LISTING_SECONDS
        wait_for_prestarted = bool(absent) and waited < timeout
        if not wait_for_list and not wait_for_prestarted:
            gpu_guard.establish(nodes, listed, timeout)
            return _final_status(nodes, ask(inventory, api), timeout)
        time.sleep(0.2)


def _final_status(nodes: Nodes, status: Status, timeout: float) -> Status:
    """Returns the status if every node has joined, or raises `Incomplete` with the failures."""
    failures = nodes.failures
    for node in status.nodes:
        name = node.name
        if node.state == ALIVE:
            if isinstance(failures.get(name), Unreachable):
                error = failures.pop(name)
                console.warn(f"{name}: accepted because Ray lists it as alive, though SSH failed: {error}")
        elif nodes.inventory.nodes[name].prestarted:
            fix = "run the command above there, then `up` again"
            failures[name] = Error(f"it did not join in {timeout:g} s; {fix}")
        elif name not in failures:
            fix = "check its `ip`, and that Ray runs there"
            failures[name] = Error(f"Ray lists no live node at its IP; {fix}")

    if failures:
        title = f"{console.count(len(failures), 'node')} of {len(status.nodes)} failed."
        raise Incomplete(str(failed(failures, f"{title} Fix the causes below, and run `up` again:")), status)
    return status


class Incomplete(Error):
    """The error of an `up` in which some nodes failed while the rest are running. It carries the status."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status
