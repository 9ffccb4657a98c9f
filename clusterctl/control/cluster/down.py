"""Implements `down`, which stops this cluster's processes on its nodes and leaves all others running."""

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.cluster import heads, reconcile
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ssh.fleet import Fleet, failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.runs import unfinished

SIGN_OFF_SECONDS = 2  # for workers to deregister from a head that keeps running


def down(inventory: Inventory, fleet: Fleet, force: bool = False) -> dict[str, list[str]]:
    """Stops the cluster, and returns the nodes that were stopped and those that clusterctl does not manage.

    Without `force`, it refuses while any job has not ended.
    """
    nodes = Nodes.connect(inventory, fleet)
    nodes.gather_brief()
    if not force:
        _require_no_jobs(nodes)
        for name in heads.foreign(nodes):
            console.warn(f"{name}: left running: {heads.foreign_advice(nodes, name)}")
            del nodes.hosts[name]
        if not inventory.cluster.address:
            heads.require_known_jobs(nodes)

    departed = reconcile.departed(nodes)
    grace = SIGN_OFF_SECONDS if inventory.cluster.address else 0
    removed, lost = reconcile.stop_departed(nodes, departed, grace)
    ended = nodes.each(lambda host: _stop(nodes, host, grace))

    for name, error in lost.items():
        if force:  # a machine that is gone for good must not fail every `down`
            console.warn(f"{name}: could not be stopped, and no longer counts as a cluster member: {error}")
        else:
            nodes.failures[name] = Error(f"{error}. If the machine is gone for good, use --force")
    if force:
        reconcile.record_members(nodes, {})

    stopped = [name for name, count in ended.items() if count] + removed
    left = [name for name in inventory.nodes if name not in inventory.managed]
    _report(inventory, stopped, left, bool(nodes.failures))
    if nodes.failures:
        raise failed(nodes.failures, "could not be stopped. Fix the causes below, and run `down` again:")
    return {"stopped": stopped, "left_running": left}


def _require_no_jobs(nodes: Nodes) -> None:
    """Raises an error that lists the jobs which have not ended, if there are any."""
    busy = reconcile.busy(nodes)
    if not busy:
        return

    owners = reconcile.colleagues_jobs(nodes)
    jobs = [f"{job} ({owners[job]}'s)" if job in owners else job for job in busy]
    raise Error(
        f"{console.count(len(busy), 'job')} not ended: {', '.join(jobs)}. "
        "`clusterctl stop ID` saves a job first; `clusterctl down --force` does not"
    )


def _stop(nodes: Nodes, host: Host, grace: float) -> int:
    """Stops the cluster on one node, and marks the unfinished runs stored there as STOPPED.

    Returns the number of processes that were ended.
    """
    ended = host.remote(service.leave)(nodes.cluster, grace)

    spec = nodes.running(host.name)
    runs_dir = spec["runs"] if spec else None
    if host.name == nodes.inventory.head:
        runs_dir = nodes.inventory.runs_dir
    if runs_dir:
        for run_id in host.remote(unfinished.abandon)(runs_dir, nodes.cluster):
            console.say(f"{run_id} had not ended, and is now STOPPED")
    return ended


def _report(inventory: Inventory, stopped: list[str], left: list[str], failures: bool) -> None:
    """Prints which nodes `down` stopped, and what it left running."""
    if stopped:
        kept_in = inventory.cluster.storage or inventory.runs_dir
        console.say(f"Stopped {', '.join(stopped)}. Run folders are kept in {kept_in}")
    elif inventory.managed and not failures:
        console.say(f"Nothing of cluster {inventory.cluster.name} was running")

    address = inventory.cluster.address
    if address:
        console.say(f"The cluster at {address} is left running: clusterctl did not start it")
    elif left:
        names = ", ".join(left)
        console.say(f"Left running, since they are prestarted: {names}. Ray exits there in about a minute")
