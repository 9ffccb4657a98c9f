"""Restarts nodes whose settings differ from the inventory's, and stops nodes that have left it."""

from collections.abc import Callable, Iterable

from clusterctl.common.config.inventory import Login
from clusterctl.common.config.owner import current_owner
from clusterctl.control import console
from clusterctl.control.cluster import heads
from clusterctl.control.cluster.access import outside_api, target_of
from clusterctl.control.cluster.nodes import Nodes, StartedNode
from clusterctl.control.cluster.spec import differences
from clusterctl.control.runs import runs
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.checks import facts
from clusterctl.node.records import NodeSpec

GRACE_SECONDS = 5  # for a node to deregister, so that Ray does not go on listing it


def busy(site: Nodes) -> dict[str, str]:
    """Returns the status of each job that stopping our nodes could kill."""
    return _ask_heads(site, runs.unended)


def colleagues_jobs(site: Nodes) -> dict[str, str]:
    """Returns the owner of each run that is somebody else's."""
    me = current_owner()
    return _ask_heads(
        site,
        lambda target: {run.id: run.owner for run in runs.list_runs(target) if run.owner and run.owner != me},
    )


def _ask_heads(site: Nodes, question: Callable[[runs.Target], dict[str, str]]) -> dict[str, str]:
    """Asks each node that is a head now."""
    found: dict[str, str] = {}
    for name in heads.running(site):
        found |= question(heads.target(site, name))
    if site.inventory.cluster.address and heads.followers_of_others(site, []):
        try:
            found |= question(target_of(site.inventory, outside_api(site.inventory, site.fleet)))
        except Error as error:  # a head that is gone has no jobs
            heads.require_known_jobs(site, error)
    return found


def restart_changed(site: Nodes, specs: dict[str, NodeSpec], busy: dict[str, str]) -> None:
    """Stops the nodes whose settings changed, so that they start anew; but never while a job runs."""
    running = {name: spec for name in site.hosts if (spec := site.running(name))}
    changed = {name: found for name in running if (found := differences(running[name], specs[name]))}
    head = site.inventory.head
    if any(running[name]["head"] for name in changed) or (head in site.hosts and head not in running):
        changed = {name: ["its head"] for name in running} | changed
    for name, found in changed.items():
        reasons = ", ".join(found)
        jobs = ", ".join(busy)
        if busy:
            console.warn(f"{name} needs a restart for: {reasons}. Run `up` again after {jobs} ends")
        else:
            console.say(f"Restarting {name} for: {reasons}")
    if not busy:
        stop(site, changed)


def stop(site: Nodes, names: Iterable[str]) -> None:
    for name in site.each(lambda host: host.remote(service.stop)(site.cluster, GRACE_SECONDS), names):
        site.facts[name]["service"]["running"] = False


def departed(site: Nodes) -> dict[str, Login]:
    """Returns the machines that an earlier `up` started and the inventory no longer has."""
    hosts = {site.inventory.login(name).host for name in site.inventory.nodes}
    return {name: member.login for name, member in site.members.items() if member.login.host not in hosts}


def check_removals(site: Nodes, force: bool) -> None:
    """Refuses to go on if that would stop a node that somebody else added. `force` takes such nodes over."""
    me = current_owner()
    inventory = site.inventory
    theirs = {name: at for name, at in departed(site).items() if site.members[name].owner not in (None, me)}
    if force:
        site.members |= {name: StartedNode(login, me) for name, login in theirs.items()}
        return
    serving, unreached = _still_serving(site, theirs)
    at_risk = {host.name for host in serving} | unreached.keys()
    names = [name for name in theirs if _removed(name) in at_risk]
    if names:
        added = ", ".join(f"{name} (added by {site.members[name].owner})" for name in names)
        hosts = " ".join(theirs[name].host for name in names)
        raise Error(
            f"{inventory.path} lacks {added}, which `up` would stop, and you are {me}. Nothing was changed. "
            f"Bring the file up to date, as with `clusterctl init {hosts}`, or add --force"
        )


def _removed(name: str) -> str:
    return f"{name} (removed)"


def _still_serving(site: Nodes, gone: dict[str, Login]) -> tuple[list[Host], Failures]:
    """Returns the machines that serve this cluster, unless the inventory has them under another name."""
    hosts, failures = site.fleet.open({_removed(name): login for name, login in gone.items()})
    seen, unseen = each(hosts.values(), lambda host: host.remote(facts.brief)(site.cluster))
    present = {known["machine"] for known in site.facts.values()}
    our_ips = {found["ip"] for known in site.facts.values() for found in known["interfaces"]}
    ours = [
        hosts[name]
        for name, known in seen.items()
        if (spec := known["service"].get("spec")) and spec["head_ip"] in our_ips
        if known["machine"] not in present
    ]
    return ours, failures | unseen


def stop_departed(site: Nodes, gone: dict[str, Login], grace: float) -> tuple[list[str], Failures]:
    """Returns the names that were stopped, and the failures, which stay in the head's record."""
    ours, failures = _still_serving(site, gone)
    stopped, unstopped = each(ours, lambda host: host.remote(service.leave)(site.cluster, grace))
    failures |= unstopped
    record_members(site, {name: login for name, login in gone.items() if _removed(name) in failures})
    return list(stopped), failures


def record_members(site: Nodes, leftover: dict[str, Login]) -> None:
    logins = leftover | {name: site.inventory.login(name) for name in site.inventory.managed}
    owners = {member.login.host: member.owner for member in site.members.values()}
    nodes = {name: login.model_dump(exclude={"python"}, exclude_none=True) for name, login in logins.items()}
    details = {
        name: {"owner": owners.get(login.host, current_owner()), "python": login.python}
        for name, login in logins.items()
    }
    site.each(lambda host: host.remote(service.members)(site.cluster, nodes, details), [site.inventory.head])


def drain_removed(site: Nodes, busy: dict[str, str]) -> None:
    gone = departed(site)
    if gone and busy:
        names = ", ".join(gone)
        jobs = ", ".join(busy)
        console.warn(f"{names} left the inventory, and will be stopped by an `up` after {jobs} ends")
        return record_members(site, gone)
    stopped, failures = stop_departed(site, gone, GRACE_SECONDS)
    for name in stopped:
        console.say(f"Stopped {name}")
    for name, error in failures.items():
        console.warn(f"{name}: could not be stopped: {error}")
