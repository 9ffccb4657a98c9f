"""Restarts nodes whose settings differ from the inventory's, and stops nodes that were removed from it."""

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
    """Returns the status, by job ID, of each unfinished job that stopping the cluster's nodes could kill."""
    return _ask_heads(nodes, runs.unended)


def colleagues_jobs(nodes: Nodes) -> dict[str, str]:
    """Returns the owner, by run ID, of each run that belongs to another user."""
    me = current_owner()

    def other_owners(target: Target) -> dict[str, str]:
        return {run.id: run.owner for run in runs.list_runs(target) if run.owner and run.owner != me}

    return _ask_heads(nodes, other_owners)


def _ask_heads(nodes: Nodes, question: Callable[[Target], dict[str, str]]) -> dict[str, str]:
    """Calls `question` for every head that the nodes currently run or follow, and merges the answers."""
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
    """Stops the nodes whose settings have changed, so that `up` starts them with the new settings.

    If any job has not ended (`busy`), it stops nothing and only warns.
    """
    running = nodes.running_specs()
    changed = {}
    for name, spec in running.items():
        settings = differences(spec, specs[name])
        if settings:
            changed[name] = settings

    # Workers cannot outlive their head, so a head that starts anew restarts them all.
    head = nodes.inventory.head
    head_changed = any(running[name]["head"] for name in changed)
    head_is_down = head in nodes.hosts and head not in running
    if head_changed or head_is_down:
        changed = {name: ["its head"] for name in running} | changed

    for name, settings in changed.items():
        reasons = ", ".join(settings)
        if busy:
            jobs = ", ".join(busy)
            console.warn(f"{name} needs a restart for: {reasons}. Run `up` again after {jobs} ends")
        else:
            console.say(f"Restarting {name} for: {reasons}")
    if not busy:
        stop(nodes, changed)


def stop(nodes: Nodes, names: Iterable[str]) -> None:
    """Stops Ray on the named nodes, and records in their facts that it no longer runs."""
    stopped = nodes.each(lambda host: host.remote(service.stop)(nodes.cluster, GRACE_SECONDS), names)
    for name in stopped:
        nodes.facts[name]["service"]["running"] = False


def departed(nodes: Nodes) -> dict[str, Login]:
    """Returns the logins of the machines that an earlier `up` started and that are no longer
    in the inventory.
    """
    hosts = {nodes.inventory.login(name).host for name in nodes.inventory.nodes}
    return {name: member.login for name, member in nodes.members.items() if member.login.host not in hosts}


def check_removals(nodes: Nodes, force: bool) -> None:
    """Raises an error if `up` would stop a node that another user added and this inventory lacks.

    With `force`, such nodes become the current user's instead.
    """
    me = current_owner()
    theirs = {}
    for name, login in departed(nodes).items():
        if nodes.members[name].owner not in (None, me):
            theirs[name] = login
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
            f"{nodes.inventory.path} lacks {added}, which `up` would stop, and you are {me}. "
            "Nothing was changed. "
            f"Bring the file up to date, as with `clusterctl init {hosts}`, or add --force"
        )


def _removed(name: str) -> str:
    """Returns the name under which a node that was removed from the inventory appears in messages."""
    return f"{name} (removed)"


def _still_serving(nodes: Nodes, gone: dict[str, Login]) -> tuple[list[Host], Failures]:
    """Returns the removed machines that still work for this cluster, and the failures to ask them.

    A machine that the inventory still has under another name is left out.
    """
    hosts, login_failures = nodes.fleet.open({_removed(name): login for name, login in gone.items()})
    their_facts, failures = each(hosts.values(), lambda host: host.remote(facts.brief)(nodes.cluster))

    our_machines = set()
    our_ips: set[str] = set()
    for known in nodes.facts.values():
        our_machines.add(known["machine"])
        our_ips.update(interface["ip"] for interface in known["interfaces"])

    serving = []
    for name, known in their_facts.items():
        spec = known["service"].get("spec")
        if spec and spec["head_ip"] in our_ips and known["machine"] not in our_machines:
            serving.append(hosts[name])
    return serving, login_failures | failures


def stop_departed(nodes: Nodes, gone: dict[str, Login], grace: float) -> tuple[list[str], Failures]:
    """Stops the machines that were removed from the inventory, and returns their names and the failures.

    A machine that could not be stopped stays in the head's record, so that a later command tries again.
    """
    ours, failures = _still_serving(nodes, gone)
    stopped, unstopped = each(ours, lambda host: host.remote(service.leave)(nodes.cluster, grace))
    failures |= unstopped
    record_members(nodes, {name: login for name, login in gone.items() if _removed(name) in failures})
    return list(stopped), failures


def record_members(nodes: Nodes, leftover: dict[str, Login]) -> None:
    """Stores on the head which nodes belong to the cluster, with their logins and who added them.

    `leftover` holds the nodes that were removed from the inventory but are not stopped yet.
    """
    logins = leftover | {name: nodes.inventory.login(name) for name in nodes.inventory.managed}
    owners = {member.login.host: member.owner for member in nodes.members.values()}

    members = {}
    details = {}
    for name, login in logins.items():
        members[name] = login.model_dump(exclude={"python"}, exclude_none=True)
        details[name] = {"owner": owners.get(login.host, current_owner()), "python": login.python}

    def store(host: Host) -> None:
        host.remote(service.members)(nodes.cluster, members, details)

    nodes.each(store, [nodes.inventory.head])


def drain_removed(nodes: Nodes, busy: dict[str, str]) -> None:
    """Stops the nodes that were removed from the inventory, or only warns if any job has not ended."""
    gone = departed(nodes)
    if gone and busy:
        names = ", ".join(gone)
        jobs = ", ".join(busy)
        console.warn(f"{names} left the inventory, and will be stopped by an `up` after {jobs} ends")
        record_members(nodes, gone)
        return

    stopped, failures = stop_departed(nodes, gone, GRACE_SECONDS)
    for name in stopped:
        console.say(f"Stopped {name}")
    for name, error in failures.items():
        console.warn(f"{name}: could not be stopped: {error}")
