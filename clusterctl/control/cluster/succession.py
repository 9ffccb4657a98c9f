"""Handles a change of head during `up`.

It makes the inventory's head the only head, and stops stale runs: those that have since been resumed on
another node.
"""

from clusterctl.control import console
from clusterctl.control.cluster import heads, reconcile
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runs import runs, stopping
from clusterctl.control.runs.histories import Histories, HistoryScan
from clusterctl.errors import Error
from clusterctl.node.runs import run_state

SAVE_SECONDS = 60  # for a stale run to save its checkpoint before it is stopped


def settle(nodes: Nodes, force: bool) -> None:
    """Stops former heads and their workers, and stops runs that have since been resumed on another node.

    It must run before the head starts, since a starting head revives the unfinished runs that it finds.
    """
    if nodes.inventory.cluster.address:
        return

    head = nodes.inventory.head
    histories = Histories.of(nodes.inventory, nodes.fleet)
    if not force:
        heads.require_known_jobs(nodes)

    former = [name for name in heads.running(nodes) if name != head]
    if former and histories:
        _stop_stale(nodes, histories.scan(nodes.failures))
    for name in former:
        _require_idle(nodes, name)

    to_restart = [*former, *heads.followers_of_others(nodes, [head])]
    if to_restart:
        console.say(f"Restarting {', '.join(to_restart)}, since {head} is the head now")
        reconcile.stop(nodes, to_restart)

    if histories and head in nodes.hosts:
        scan = histories.scan(nodes.failures, peers=_peers(nodes))
        _stop_stale(nodes, scan)
        for history in scan.earlier():
            latest = scan.runs[history["run"]][0]
            kept = scan.name_of(history)
            console.say(
                f"{latest['run']} was resumed on {latest['node']}; its earlier history is kept as {kept}"
            )


def _stop_stale(nodes: Nodes, scan: HistoryScan) -> None:
    """Stops each run that is still running on a head although another node has a later history of it."""
    for name in heads.running(nodes):
        stale_ids = set()
        for history in scan.superseded():
            if history["running"] and history["node"] == name:
                stale_ids.add(history["run"])
        if not stale_ids:
            continue

        console.say(f"Stopping {', '.join(sorted(stale_ids))} on {name}: another node has a later history")
        target = heads.target(nodes, name)
        stale_runs = [run for run in runs.list_runs(target) if run.id in stale_ids]
        stopping.stop_all(target, stale_runs, SAVE_SECONDS)


def _require_idle(nodes: Nodes, name: str) -> None:
    """Raises an error if a former head still has unfinished jobs.

    A run that is only waiting to be revived does not count, since it can be resumed on the new head.
    """
    target = heads.target(nodes, name)
    waiting = {run.id for run in runs.list_runs(target) if run.message == run_state.ORPHANED}
    jobs = [job for job in runs.unended(target) if job not in waiting]
    if jobs:
        raise Error(
            f"{name} still runs as the head, with {', '.join(jobs)}, and {nodes.inventory.path} names "
            f"{nodes.inventory.head} as the head. Nothing was restarted. Keep {name} as the head in the "
            "inventory until its jobs have ended or been stopped"
        )


def _peers(nodes: Nodes) -> list[str]:
    """Returns the known IPs of all nodes that clusterctl manages, except the head."""
    ips = []
    for name in nodes.inventory.managed:
        if name == nodes.inventory.head:
            continue
        ip = nodes.ips.get(name) or nodes.inventory.declared_ip(name)
        if ip:
            ips.append(ip)
    return ips
