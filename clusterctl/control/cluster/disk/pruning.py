"""`prune`."""

from typing import Any

from clusterctl.control.cluster.disk.nodes import DISK_SECONDS, Disks
from clusterctl.control.runs import runs
from clusterctl.control.runs.target import Target
from clusterctl.control.runtimes import environment
from clusterctl.control.ssh import holding
from clusterctl.control.ssh.fleet import failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput
from clusterctl.node import paths
from clusterctl.node.runs import prune as on_node

SENDING = "another clusterctl is sending or pruning inputs"


def prune(disks: Disks, target: Target, days: float, dry_run: bool) -> dict[str, Any]:
    """Returns what `prune --json` prints."""
    if not days >= 0:
        raise BadInput(f"--days is {days:g}, but must be 0 or more; change it")
    envs = {host.name: environment.folder(disks.inventory, host) for host in disks.hosts}
    leaders = disks.leaders({name: [folder, *disks.inputs_dirs] for name, folder in envs.items()})
    own = disks.uploader.inputs_dir if disks.uploader else ""

    def leads(host: Host, folder: str) -> bool:
        return leaders[host.name].get(folder) == host.name

    def on(host: Host) -> list[on_node.Item]:
        items = []
        if leads(host, envs[host.name]):
            prune_envs = host.remote(on_node.environments, DISK_SECONDS)
            items += prune_envs(envs[host.name], needed, host.name in idle_stores, days, dry_run)
        for folder in (folder for folder in disks.inputs_dirs if leads(host, folder)):
            keep_all = SENDING if folder == own and host.name not in idle_inputs else doubt
            items += host.remote(on_node.inputs, DISK_SECONDS)(folder, needed, keep_all, days, dry_run)
        return items

    stores = {host: f"{envs[host.name]}/store" for host in disks.hosts if leads(host, envs[host.name])}
    inputs = {host: own for host in disks.hosts if leads(host, own)}
    with holding.for_deleting(stores) as idle_stores, holding.for_deleting(inputs) as idle_inputs:
        needed, doubt = _in_use(disks, target)
        found = disks.each(on)
    items: list[dict[str, Any]] = [{"node": name, **item} for name, there in found.items() for item in there]
    freed = sum(item["bytes"] for item in items if not item["kept"])
    return {"dry_run": dry_run, "bytes": freed, "items": items, "errors": disks.errors()}


def _in_use(disks: Disks, target: Target) -> tuple[dict[str, str], str]:
    """Returns the reason to keep each name that is needed, and any reason to keep every input."""
    starting = runs.starting(target)  # first, since such a run may get its folder at any moment
    needs = disks.each(lambda host: host.remote(on_node.needs, DISK_SECONDS)(disks.runs_dirs(host)))
    runtimes = environment.locate(disks.inventory, disks.hosts)
    disks.failures |= runtimes.failures
    if disks.head_failed:
        raise failed(disks.failures, "nothing was deleted, since the head's runs cannot be read:")
    needed = {lock["name"]: "the inventory asks for it" for lock in runtimes.locks.values() if lock}
    needed |= {name: reason for own in needs.values() for name, reason in own["names"].items()}
    doubt = f"{starting[0].id} is starting, and may use it" if starting else _unseen_users(disks, needs)
    return needed, doubt


def _unseen_users(disks: Disks, needs: dict[str, on_node.NamesInUse]) -> str:
    """A cluster with the same `data_dir` has the same inputs, and only its head knows which it needs."""
    cluster = disks.inventory.cluster
    uploader = disks.uploader
    if not uploader or cluster.storage or uploader.inputs_dir.startswith(f"{paths.HOME}/{cluster.name}/"):
        return ""
    heads = {cluster.name, *(name for own in needs.values() for name in own["heads"])}
    unseen = sorted({name for own in needs.values() for name in own["workers"]} - heads)
    return f"the cluster {unseen[0]} may use it, and its head was not reached" if unseen else ""
