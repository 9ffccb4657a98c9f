"""The part of `up` that leaves the inventory's head as the only one, with no stale run to go on with."""

from clusterctl.control import console
from clusterctl.control.cluster import heads, reconcile
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runs import runs
from clusterctl.control.runs.histories import Histories, Survey
from clusterctl.errors import Error
from clusterctl.node.runs import run_state

SAVE_SECONDS = 60  # for a run that has gone on elsewhere to save what it has made here


def settle(site: Nodes, force: bool) -> None:
    """Comes before the head starts, which revives the runs that it finds unfinished."""
    if site.inventory.cluster.address:
        return
    head = site.inventory.head
    histories = Histories.of(site.inventory, site.fleet)
    if not force:
        heads.require_known_jobs(site)
    former = [name for name in heads.running(site) if name != head]
    if former and histories:
        _stop_stale(site, histories.survey(site.failures))
    for name in former:
        _require_idle(site, name)
    strays = [*former, *heads.followers_of_others(site, [head])]
    if strays:
        console.say(f"Restarting {', '.join(strays)}, since {head} is the head now")
        reconcile.stop(site, strays)
    if histories and head in site.hosts:
        survey = histories.survey(site.failures, peers=_peers(site))
        _stop_stale(site, survey)
        for history in survey.earlier():
            latest = survey.runs[history["run"]][0]
            kept = survey.name_of(history)
            console.say(
                f"{latest['run']} has gone on at {latest['node']}; its earlier history is kept as {kept}"
            )


def _stop_stale(site: Nodes, survey: Survey) -> None:
    for name in heads.running(site):
        stale = {one["run"] for one in survey.superseded() if one["running"] and one["node"] == name}
        if stale:
            console.say(f"Stopping {', '.join(sorted(stale))} on {name}: another node has a later history")
            target = heads.target(site, name)
            runs.stop_all(target, [run for run in runs.list_runs(target) if run.id in stale], SAVE_SECONDS)


def _require_idle(site: Nodes, name: str) -> None:
    """A run that only waits to be revived does not count: it can be resumed at the new head."""
    target = heads.target(site, name)
    waiting = {run.id for run in runs.list_runs(target) if run.message == run_state.ORPHANED}
    jobs = [job for job in runs.unended(target) if job not in waiting]
    if jobs:
        raise Error(
            f"{name} still runs as the head, with {', '.join(jobs)}, and {site.inventory.path} names "
            f"{site.inventory.head}. Nothing was restarted. Name {name} as the head until its jobs "
            "have ended, or you have stopped them"
        )


def _peers(site: Nodes) -> list[str]:
    others = (name for name in site.inventory.managed if name != site.inventory.head)
    return [ip for name in others if (ip := site.ips.get(name) or site.inventory.declared_ip(name))]
