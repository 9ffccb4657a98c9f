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
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.checks import facts
from clusterctl.node.records import NodeSpec

GRACE_SECONDS = 5  # for a node to deregister, so that Ray does not go on listing it


def busy(nodes: Nodes) -> dict[str, str]:
    """Returns the status of each job that stopping our nodes could kill."""
    return _ask_heads(nodes, runs.unended)


def colleagues_jobs(nodes: Nodes) -> dict[str, str]:
    """Returns the owner of each run that is somebody else's."""
    me = current_owner()
    return _ask_heads(
        nodes,
        lambda target: {run.id: run.owner for run in runs.list_runs(target) if run.owner and run.owner != me},
    )


def _ask_heads(nodes: Nodes, question: Callable[[Target], dict[str, str]]) -> dict[str, str]:
    """Asks each node that is a head now."""
    found: dict[str, str] = {}
    for name in heads.running(nodes):
        found |= question(heads.target(nodes, name))
    if nodes.inventory.cluster.address and heads.followers_of_others(nodes, []):
        try:
            found |= question(target_of(nodes.inventory, outside_api(nodes.inventory, nodes.fleet)))
        except Error as error:  # a head that is gone has no jobs
            heads.require_known_jobs(nodes, error)
    return found


def restart_changed(nodes: Nodes, specs: dict[str, NodeSpec], busy: dict[str, str]) -> None:
    """Stops the nodes whose settings changed, so that they start anew; but never while a job runs."""
    running = {name: spec for name in nodes.hosts if (spec := nodes.running(name))}
    changed = {name: found for name in running if (found := differences(running[name], specs[name]))}
    head = nodes.inventory.head
    if any(running[name]["head"] for name in changed) or (head in nodes.hosts and head not in running):
        changed = {name: ["its head"] for name in running} | changed
    for name, found in changed.items():
        reasons = ", ".join(found)
        jobs = ", ".join(busy)
        if busy:
            console.warn(f"{name} needs a restart for: {reasons}. Run `up` again after {jobs} ends")
        else:
            console.say(f"Restarting {name} for: {reasons}")
    if not busy:
        stop(nodes, changed)


def stop(nodes: Nodes, names: Iterable[str]) -> None:
    for name in nodes.each(lambda host: host.remote(service.stop)(nodes.cluster, GRACE_SECONDS), names):
        nodes.facts[name]["service"]["running"] = False


def departed(nodes: Nodes) -> dict[str, Login]:
    """Returns the machines that an earlier `up` started and the inventory no longer has."""
    hosts = {nodes.inventory.login(name).host for name in nodes.inventory.nodes}
    return {name: member.login for name, member in nodes.members.items() if member.login.host not in hosts}


def check_removals(nodes: Nodes, force: bool) -> None:
    """Refuses to go on if that would stop a node that somebody else added. `force` takes such nodes over."""
    me = current_owner()
    inventory = nodes.inventory
    theirs = {name: at for name, at in departed(nodes).items() if nodes.members[name].owner not in (None, me)}
    if force:
        nodes.members |= {name: StartedNode(login, me) for name, login in theirs.items()}
        return
    serving, unreached = _still_serving(nodes, theirs)
    at_risk = {host.name for host in serving} | unreached.keys()
    names = [name for name in theirs if _removed(name) in at_risk]
    if names:
        added = ", ".join(f"{name} (added by {nodes.members[name].owner})" for name in names)
        hosts = " ".join(theirs[name].host for name in names)
        raise Error(
            f"{inventory.path} lacks {added}, which `up` would stop, and you are {me}. Nothing was changed. "
            f"Bring the file up to date, as with `clusterctl init {hosts}`, or add --force"
        )


def _removed(name: str) -> str:
    return f"{name} (removed)"


def _still_serving(nodes: Nodes, gone: dict[str, Login]) -> tuple[list[Host], Failures]:
    """Returns the machines that serve this cluster, unless the inventory has them under another name."""
    hosts, failures = nodes.fleet.open({_removed(name): login for name, login in gone.items()})
    seen, unseen = each(hosts.values(), lambda host: host.remote(facts.brief)(nodes.cluster))
    present = {known["machine"] for known in nodes.facts.values()}
    our_ips = {found["ip"] for known in nodes.facts.values() for found in known["interfaces"]}
    ours = [
        hosts[name]
        for name, known in seen.items()
        if (spec := known["service"].get("spec")) and spec["head_ip"] in our_ips
        if known["machine"] not in present
    ]
    return ours, failures | unseen


def stop_departed(nodes: Nodes, gone: dict[str, Login], grace: float) -> tuple[list[str], Failures]:
    """Returns the names that were stopped, and the failures, which stay in the head's record."""
    ours, failures = _still_serving(nodes, gone)
    stopped, unstopped = each(ours, lambda host: host.remote(service.leave)(nodes.cluster, grace))
    failures |= unstopped
    record_members(nodes, {name: login for name, login in gone.items() if _removed(name) in failures})
    return list(stopped), failures


def record_members(nodes: Nodes, leftover: dict[str, Login]) -> None:
    logins = leftover | {name: nodes.inventory.login(name) for name in nodes.inventory.managed}
    owners = {member.login.host: member.owner for member in nodes.members.values()}
    stored = {name: login.model_dump(exclude={"python"}, exclude_none=True) for name, login in logins.items()}
    details = {
        name: {"owner": owners.get(login.host, current_owner()), "python": login.python}
        for name, login in logins.items()
    }
    nodes.each(
        lambda host: host.remote(service.members)(nodes.cluster, stored, details), [nodes.inventory.head]
    )


def drain_removed(nodes: Nodes, busy: dict[str, str]) -> None:
    gone = departed(nodes)
    if gone and busy:
        names = ", ".join(gone)
        jobs = ", ".join(busy)
        console.warn(f"{names} left the inventory, and will be stopped by an `up` after {jobs} ends")
        return record_members(nodes, gone)
    stopped, failures = stop_departed(nodes, gone, GRACE_SECONDS)
    for name in stopped:
        console.say(f"Stopped {name}")
    for name, error in failures.items():
        console.warn(f"{name}: could not be stopped: {error}")
