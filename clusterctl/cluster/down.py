"""`down`: end this cluster's processes, and no others."""

from clusterctl import console
from clusterctl.cluster import reconcile
from clusterctl.cluster.access import head_api, outside_api
from clusterctl.cluster.site import Site
from clusterctl.config.inventory import Inventory
from clusterctl.errors import Error
from clusterctl.jobs import runs
from clusterctl.jobs.runs import Target
from clusterctl.jobs.store import SshStore
from clusterctl.remote.fleet import Fleet, failed

SIGN_OFF_SECONDS = 2  # for workers whose head lives on


def down(inventory: Inventory, fleet: Fleet, force: bool = False) -> dict[str, list[str]]:
    """Returns the nodes that were stopped, and those that are not ours to stop."""
    site = Site.connect(inventory, fleet)
    site.facts = site.each(lambda host: host.call("facts.brief", cluster=site.cluster))
    _settle_jobs(site, force)
    for name in [name for name in site.hosts if not force and reconcile.is_foreign(site, name)]:
        console.warn(f"{name}: left running: {reconcile.foreign_advice(site, name)}")
        del site.hosts[name]
    gone = reconcile.departed(site)
    grace = SIGN_OFF_SECONDS if inventory.cluster.address else 0
    removed, lost = reconcile.stop_departed(site, gone, grace)
    ended = site.each(lambda host: host.call("service.stop", cluster=site.cluster, grace=grace))
    for name, error in lost.items():
        console.warn(f"{name}: could not be stopped: {error}")
    if gone:
        reconcile.record_members(site, {})
    stopped = [name for name, count in ended.items() if count] + removed
    left = [name for name in inventory.nodes if name not in inventory.managed]
    _report(inventory, stopped, left, bool(site.failures))
    if site.failures:
        raise failed(site.failures, "could not be stopped. Run `down` again when that is mended:")
    return {"stopped": stopped, "left_running": left}


def _settle_jobs(site: Site, force: bool) -> None:
    """Refuse while jobs run. When forced, end them so that their folders say STOPPED."""
    for name, host in site.hosts.items():
        service = site.facts[name]["service"]
        if not service["running"] or not (service["spec"]["head"] or site.inventory.cluster.address):
            continue
        try:
            own = service["spec"]["head"]
            api = (
                head_api(host, host.call("service.access", cluster=site.cluster))
                if own
                else outside_api(site.inventory, site.fleet)
            )
            busy = runs.busy(api)
            if busy and force and own:
                target = Target(SshStore(host, site.inventory.runs_dir), api)
                for run in runs.list_runs(target):
                    if run.live:
                        api.stop(run.submission)
                        runs.wait(target, run, 5)
        except Error:  # a head that does not answer must not keep anyone from stopping it
            return
        if busy and not force:
            raise Error(
                f"{console.count(len(busy), 'job')} not ended: {', '.join(busy)}. "
                "`clusterctl stop ID` saves a job first; `clusterctl down --force` does not"
            )
        return


def _report(inventory: Inventory, stopped: list[str], left: list[str], failures: bool) -> None:
    if stopped:
        console.say(f"Stopped {', '.join(stopped)}. Run folders are kept in {inventory.runs_dir}")
    elif inventory.managed and not failures:
        console.say(f"Nothing of cluster {inventory.cluster.name} was running")
    if inventory.cluster.address:
        console.say(
            f"The cluster at {inventory.cluster.address} is left running: clusterctl did not start it"
        )
    elif left:
        console.say(
            f"Left running, being prestarted: {', '.join(left)}. Ray exits there by itself in about a minute"
        )
