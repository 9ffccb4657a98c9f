"""The part of `up` that leaves the inventory's head as the only one, with no stale run to go on with."""

from clusterctl.control import console
from clusterctl.control.cluster import heads, reconcile
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runs import runs, stopping
from clusterctl.control.runs.histories import Histories, HistoryScan
from clusterctl.errors import Error
from clusterctl.node.runs import run_state

SAVE_SECONDS = 60  # for a run that has gone on elsewhere to save what it has made here


def settle(nodes: Nodes, force: bool) -> None:
    """Comes before the head starts, which revives the runs that it finds unfinished."""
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
    strays = [*former, *heads.followers_of_others(nodes, [head])]
    if strays:
        console.say(f"Restarting {', '.join(strays)}, since {head} is the head now")
        reconcile.stop(nodes, strays)
    if histories and head in nodes.hosts:
        scan = histories.scan(nodes.failures, peers=_peers(nodes))
        _stop_stale(nodes, scan)
        for history in scan.earlier():
            latest = scan.runs[history["run"]][0]
            kept = scan.name_of(history)
            console.say(
                f"{latest['run']} has gone on at {latest['node']}; its earlier history is kept as {kept}"
            )


def _stop_stale(nodes: Nodes, scan: HistoryScan) -> None:
    for name in heads.running(nodes):
        stale = {one["run"] for one in scan.superseded() if one["running"] and one["node"] == name}
        if stale:
            console.say(f"Stopping {', '.join(sorted(stale))} on {name}: another node has a later history")
            target = heads.target(nodes, name)
            stopping.stop_all(
                target, [run for run in runs.list_runs(target) if run.id in stale], SAVE_SECONDS
            )


def _require_idle(nodes: Nodes, name: str) -> None:
    """A run that only waits to be revived does not count: it can be resumed at the new head."""
    target = heads.target(nodes, name)
    waiting = {run.id for run in runs.list_runs(target) if run.message == run_state.ORPHANED}
    jobs = [job for job in runs.unended(target) if job not in waiting]
    if jobs:
        raise Error(
            f"{name} still runs as the head, with {', '.join(jobs)}, and {nodes.inventory.path} names "
            f"{nodes.inventory.head}. Nothing was restarted. Name {name} as the head until its jobs "
            "have ended, or you have stopped them"
        )


def _peers(nodes: Nodes) -> list[str]:
    others = (name for name in nodes.inventory.managed if name != nodes.inventory.head)
    return [ip for name in others if (ip := nodes.ips.get(name) or nodes.inventory.declared_ip(name))]
