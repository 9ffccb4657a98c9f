"""`up`: make the cluster match the inventory."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from clusterctl import console
from clusterctl.cluster import doctor, network, prestarted, reconcile, runtimes, spec
from clusterctl.cluster.access import head_api
from clusterctl.cluster.checks import links
from clusterctl.cluster.site import Site
from clusterctl.cluster.status import ALIVE, Status, ask, entries_of
from clusterctl.cluster.waves import Waves
from clusterctl.config.inventory import Inventory
from clusterctl.errors import Error
from clusterctl.jobs.api import RayApi
from clusterctl.remote.diagnose import Unreachable
from clusterctl.remote.fleet import Fleet, failed
from clusterctl.remote.host import Host

TIMEOUT_SECONDS = 300
LISTING_SECONDS = 90  # for Ray's list to catch up with nodes that are healthy, or gone
Specs = dict[str, dict[str, Any]]
Start = Callable[[Host], object]


def up(inventory: Inventory, fleet: Fleet, timeout: float = TIMEOUT_SECONDS) -> Status:
    site = Site.connect(inventory, fleet)
    api = prestarted.await_head(inventory, fleet, timeout) if inventory.cluster.address else None
    _inspect(site)
    _check(site)
    specs = _specs(site, api)
    busy = reconcile.busy(site)
    reconcile.restart_changed(site, specs, busy)
    waves = Waves(site)
    api, head, start = _start(site, specs, api, waves)
    reconcile.drain_removed(site, busy)
    _await_healthy(site, head, timeout, waves, start)
    _arrange_boot(site)
    return _await_listed(site, api, head, timeout)


def _inspect(site: Site) -> None:
    site.survey(runtimes.provide(site))
    for name in [name for name in site.hosts if reconcile.is_foreign(site, name)]:
        site.drop(name, Error(reconcile.foreign_advice(site, name)))
    for name, ip in network.choose_ips(site).items():
        console.say(f"{name}: using {ip} on {(site.interface(name) or {}).get('name')}")


def _check(site: Site) -> None:
    """Drop the nodes that would hang. Before any starts, also tell of what may hurt later."""
    starting = not all(map(site.running, site.hosts))
    for check in doctor.BLOCKING + ([links.quick] if starting and len(site.hosts) > 1 else []):
        for finding in list(check(site)):
            if finding.level == "fail":
                site.drop(finding.node, Error(str(finding)))
    _need_head(site)
    if starting:
        for nodes, finding in doctor.fold(found for found in doctor.quick(site) if found.level != "ok"):
            console.warn(f"{nodes}: {finding}")
        _need_head(site)


def _need_head(site: Site) -> None:
    if site.inventory.head in site.failures:
        raise failed(site.failures, f"the head {site.inventory.head} failed, so the cluster is not up:")


def _specs(site: Site, api: RayApi | None) -> Specs:
    inventory = site.inventory
    head_ip = (
        next(node.ip for node in api.nodes() if node.head and node.alive) if api else site.ips[inventory.head]
    )
    specs = {}
    for name in site.hosts:
        interface = (site.interface(name) or {})["name"]
        found = spec.node_spec(inventory, name, site.ips[name], interface, site.runtimes[name], head_ip)
        specs[name] = found | {"port": inventory.cluster.port}
    site.ips.setdefault(inventory.head, head_ip)
    return specs


def _start(
    site: Site, specs: Specs, api: RayApi | None, waves: Waves
) -> tuple[RayApi, dict[str, Any], Start]:
    """Workers start while the head still does. Returns its API, IP and port, and how to start the rest."""
    inventory = site.inventory
    head = {"head_ip": site.ips[inventory.head], "port": inventory.cluster.port or spec.DEFAULT_PORT}

    def start(host: Host, ports: dict[str, Any], token: str | None) -> dict[str, Any]:
        return host.call("service.start", spec=specs[host.name] | ports, secret=token)

    if starting := [name for name in site.hosts if not site.running(name)]:
        console.say(f"Starting Ray on {', '.join(starting)}")
    if api is None:
        service = site.each(lambda host: start(host, {}, None), [inventory.head])
        _need_head(site)
        api = head_api(site.hosts[inventory.head], service[inventory.head])
        head = {key: service[inventory.head]["spec"][key] for key in head}
    worker = partial(start, ports=head, token=api.token)
    site.each(worker, [name for name in site.hosts if name != inventory.head and name not in waves.later])
    return api, head, worker


def _await_healthy(site: Site, head: dict[str, Any], timeout: float, waves: Waves, start: Start) -> None:
    def healthy(host: Host, seconds: float = timeout) -> None:
        state = host.call("service.wait", wait=seconds + 30, cluster=site.cluster, seconds=seconds)
        if state["phase"] != "healthy":
            cause = state.get("cause") or f"it is {state['phase']} after {seconds:g} s"
            log = f"\nThe end of {state['log_path']}:\n{state['log']}" if state.get("log") else ""
            raise Error(f"Ray did not start: {cause}{log}")

    def joined(host: Host) -> None:
        target = {"ip": head["head_ip"], "port": head["port"], "greeting": None}
        if error := host.call("net.dial", targets=[target], seconds=network.DIAL_SECONDS)[0].get("error"):
            if not site.running(host.name):
                host.call("service.stop", cluster=site.cluster)
            raise Error(
                f"it cannot reach the head at {head['head_ip']}:{head['port']} ({error}); {links.OPEN_UP}"
            )
        with waves.turn(host.name):
            if host.name in waves.later:
                start(host)
            healthy(host)

    site.each(healthy, [site.inventory.head])
    if site.inventory.head in site.failures:
        started = [name for name in site.hosts if not site.running(name)]
        site.each(lambda host: host.call("service.stop", cluster=site.cluster), started)
    _need_head(site)
    site.each(joined, [name for name in site.hosts if name != site.inventory.head])


def _arrange_boot(site: Site) -> None:
    wanted = site.inventory.cluster.start_at_boot
    changing = [name for name in site.hosts if site.facts[name]["starts_at_boot"] != wanted]
    function = "autostart.install" if wanted else "autostart.remove"
    for name, means in site.each(lambda host: host.call(function, cluster=site.cluster), changing).items():
        console.say(f"{name}: starts at boot, by {means}" if wanted else f"{name}: no longer starts at boot")


def _await_listed(site: Site, api: RayApi, head: dict[str, Any], timeout: float) -> Status:
    """Wait until Ray lists each node as alive, and no longer lists its earlier self."""
    inventory = site.inventory
    by_hand = [name for name, node in inventory.nodes.items() if node.prestarted]
    began, told = time.monotonic(), False
    while True:
        listed = api.nodes()
        alive = {name: sum(e.alive for e in entries_of(inventory, name, listed)) for name in inventory.nodes}
        waited = time.monotonic() - began
        absent = [name for name in by_hand if not alive[name]]
        for name in [] if told else absent:
            prestarted.instruct(inventory, name, head["port"], head["head_ip"], bool(api.token), timeout)
        told = True
        settling = any(alive[name] != 1 for name in site.hosts) and waited < LISTING_SECONDS
        if not settling and not (absent and waited < timeout):
            return _conclude(site, ask(inventory, api), timeout)
        time.sleep(0.2)


def _conclude(site: Site, status: Status, timeout: float) -> Status:
    failures = site.failures
    for node in status.nodes:
        if node.state == ALIVE and isinstance(failures.get(node.name), Unreachable):
            console.warn(
                f"{node.name}: accepted because Ray lists it as alive, though SSH failed: "
                f"{failures.pop(node.name)}"
            )
        elif node.state != ALIVE and site.inventory.nodes[node.name].prestarted:
            failures[node.name] = Error(
                f"it did not join in {timeout:g} s; run the command above there, then `up` again"
            )
        elif node.state != ALIVE:
            failures.setdefault(
                node.name, Error("Ray lists no live node at its IP; check its `ip`, and that Ray runs there")
            )
    if failures:
        title = (
            f"{console.count(len(failures), 'node')} of {len(status.nodes)} failed. "
            "The next `up` goes on from here:"
        )
        raise Incomplete(str(failed(failures, title)), status)
    return status


class Incomplete(Error):
    """Some nodes failed, and the rest run."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status
