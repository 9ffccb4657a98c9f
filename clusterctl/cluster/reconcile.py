"""Deals with nodes that run with other settings than the inventory's, or have left it."""

from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.cluster.access import head_api, outside_api
from clusterctl.cluster.site import Site
from clusterctl.cluster.spec import differences
from clusterctl.config.inventory import Login
from clusterctl.errors import Error
from clusterctl.jobs import runs
from clusterctl.remote.fleet import Failures, each

GRACE_SECONDS = 5  # for a node to sign off, so that Ray does not go on listing it


def is_foreign(site: Site, name: str) -> bool:
    """Whether the node serves a cluster of the same name whose head is not in this inventory."""
    running, head = site.running(name), site.inventory.head
    if not running or running["head"] or site.inventory.cluster.address or head not in site.facts:
        return False
    ours = {found["ip"] for facts in site.facts.values() for found in facts["interfaces"]}
    ours |= {site.inventory.declared_ip(node) for node in site.inventory.nodes}
    return running["head_ip"] not in ours


def foreign_advice(site: Site, name: str) -> str:
    return (
        f'it serves another cluster named "{site.cluster}", '
        f"whose head is {site.facts[name]['service']['spec']['head_ip']}. "
        "Give yours another cluster.name, or stop that one with `clusterctl down --force`"
    )


def busy(site: Site) -> dict[str, str]:
    """The jobs that stopping our nodes could kill, on whichever node is the head now."""
    running = {name: spec for name in site.hosts if (spec := site.running(name))}
    heads = [site.hosts[name] for name, spec in running.items() if spec["head"]]
    try:
        if heads:
            return runs.busy(head_api(heads[0], heads[0].call("service.access", cluster=site.cluster)))
        return (
            runs.busy(outside_api(site.inventory, site.fleet))
            if running and site.inventory.cluster.address
            else {}
        )
    except Error:  # Ray does not answer, so go by the run folders
        found = (
            heads[0].call("unfinished.ids", runs=site.inventory.runs_dir, cluster=site.cluster)
            if heads
            else []
        )
        return dict.fromkeys(found, "RUNNING")


def restart_changed(site: Site, specs: dict[str, dict[str, Any]], busy: dict[str, str]) -> None:
    """Stop the nodes whose settings changed, so that they start anew; but never under a job."""
    running = {name: spec for name in site.hosts if (spec := site.running(name))}
    changed = {name: found for name in running if (found := differences(running[name], specs[name]))}
    head = site.inventory.head
    if any(running[name]["head"] for name in changed) or (head in site.hosts and head not in running):
        changed = {name: ["its head"] for name in running} | changed
    for name, found in changed.items():
        if busy:
            console.warn(
                f"{name} needs a restart for: {', '.join(found)}. Run `up` again after {', '.join(busy)} ends"
            )
        else:
            console.say(f"Restarting {name} for: {', '.join(found)}")
    if not busy:
        for name in site.each(
            lambda host: host.call("service.stop", cluster=site.cluster, grace=GRACE_SECONDS), changed
        ):
            site.facts[name]["service"]["running"] = False


def departed(site: Site) -> dict[str, Login]:
    """Machines that an earlier `up` started and the inventory no longer has, from the head's record."""
    head = site.hosts.get(site.inventory.head)
    record = head.call("service.members", cluster=site.cluster) if head else {}
    hosts = {site.inventory.login(name).host for name in site.inventory.nodes}
    for login in record.values():  # a key that another laptop used
        login["key"] = (
            login["key"] if Path(login.get("key") or "").is_file() else site.inventory.login_at("any").key
        )
    return {name: Login(**login) for name, login in record.items() if login["host"] not in hosts}


def stop_departed(site: Site, gone: dict[str, Login], grace: float) -> tuple[list[str], Failures]:
    """The names that were stopped, and the failures, which stay in the head's record.

    A machine that is a present node by another name is left running.
    """
    hosts, failures = site.fleet.open({f"{name} (removed)": login for name, login in gone.items()})
    facts, more = each(hosts.values(), lambda host: host.call("facts.brief", cluster=site.cluster))
    present = {known["machine"] for known in site.facts.values()}
    head_ips = {found["ip"] for found in site.facts[site.inventory.head]["interfaces"]} if gone else set()
    ours = [
        hosts[name]
        for name, known in facts.items()
        if known["machine"] not in present and known["service"].get("spec", {}).get("head_ip") in head_ips
    ]
    stopped, most = each(ours, lambda host: host.call("service.leave", cluster=site.cluster, grace=grace))
    failures |= more | most
    record_members(site, {name: login for name, login in gone.items() if f"{name} (removed)" in failures})
    return list(stopped), failures


def record_members(site: Site, leftover: dict[str, Login]) -> None:
    logins = leftover | {name: site.inventory.login(name) for name in site.inventory.managed}
    nodes = {name: login.model_dump(exclude_none=True) for name, login in logins.items()}
    site.each(
        lambda host: host.call("service.members", cluster=site.cluster, nodes=nodes), [site.inventory.head]
    )


def drain_removed(site: Site, busy: dict[str, str]) -> None:
    gone = departed(site)
    if gone and busy:
        console.warn(
            f"{', '.join(gone)} left the inventory, "
            f"and will be stopped by an `up` after {', '.join(busy)} ends"
        )
        return record_members(site, gone)
    stopped, failures = stop_departed(site, gone, GRACE_SECONDS)
    for name in stopped:
        console.say(f"Stopped {name}")
    for name, error in failures.items():
        console.warn(f"{name}: could not be stopped: {error}")
