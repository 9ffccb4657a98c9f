"""`down`: end this cluster's processes, and no others."""

from clusterctl import console
from clusterctl.cluster import reconcile
from clusterctl.cluster.site import Site
from clusterctl.config.inventory import Inventory
from clusterctl.errors import Error
from clusterctl.remote.fleet import Fleet, failed
from clusterctl.remote.host import Host

SIGN_OFF_SECONDS = 2  # for workers whose head lives on


def down(inventory: Inventory, fleet: Fleet, force: bool = False) -> dict[str, list[str]]:
    """Returns the nodes that were stopped, and those that are not ours to stop."""
    site = Site.connect(inventory, fleet)
    site.facts = site.each(lambda host: host.call("facts.brief", cluster=site.cluster))
    if not force:
        _refuse_if_busy(site)
    for name in [name for name in site.hosts if not force and reconcile.is_foreign(site, name)]:
        console.warn(f"{name}: left running: {reconcile.foreign_advice(site, name)}")
        del site.hosts[name]
    gone = reconcile.departed(site)
    grace = SIGN_OFF_SECONDS if inventory.cluster.address else 0
    removed, lost = reconcile.stop_departed(site, gone, grace)
    ended = site.each(lambda host: _stop(site, host, grace))
    if force:  # a machine that is gone for good must not fail every `down`
        for name, error in lost.items():
            console.warn(f"{name}: could not be stopped, and is forgotten: {error}")
        reconcile.record_members(site, {})
    else:
        site.failures |= {
            name: Error(f"{error}. If it is gone for good, use --force") for name, error in lost.items()
        }
    stopped = [name for name, count in ended.items() if count] + removed
    left = [name for name in inventory.nodes if name not in inventory.managed]
    _report(inventory, stopped, left, bool(site.failures))
    if site.failures:
        raise failed(site.failures, "could not be stopped. Run `down` again when that is mended:")
    return {"stopped": stopped, "left_running": left}


def _refuse_if_busy(site: Site) -> None:
    if busy := reconcile.busy(site):
        raise Error(
            f"{console.count(len(busy), 'job')} not ended: {', '.join(busy)}. "
            "`clusterctl stop ID` saves a job first; `clusterctl down --force` does not"
        )


def _stop(site: Site, host: Host, grace: float) -> int:
    ended = host.call("service.leave", cluster=site.cluster, grace=grace)
    if host.name == site.inventory.head:
        for run_id in host.call("unfinished.abandon", runs=site.inventory.runs_dir, cluster=site.cluster):
            console.say(f"{run_id} had not ended, and is now STOPPED")
    return ended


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
