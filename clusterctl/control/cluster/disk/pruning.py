"""Implements `prune`, which deletes unused environments and uploaded input files from the nodes."""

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
    """Deletes the environments and inputs that are not needed and were not used for `days` days.

    Returns the document that `prune --json` prints.
    """
    if not days >= 0:
        raise BadInput(f"--days is {days:g}, but must be 0 or more; change it")

    envs = {host.name: environment.folder(disks.inventory, host) for host in disks.hosts}
    leaders = disks.leaders({name: [folder, *disks.inputs_dirs] for name, folder in envs.items()})
    own_inputs = disks.uploader.inputs_dir if disks.uploader else ""

    def leads(host: Host, folder: str) -> bool:
        return leaders[host.name].get(folder) == host.name

    def prune_node(host: Host) -> list[on_node.Item]:
        """Prunes the folders that this node leads, and returns what was deleted or kept."""
        items = []
        if leads(host, envs[host.name]):
            prune_envs = host.remote(on_node.environments, DISK_SECONDS)
            items += prune_envs(envs[host.name], needed, host.name in idle_stores, days, dry_run)
        for folder in disks.inputs_dirs:
            if not leads(host, folder):
                continue
            keep_all = reason_to_keep_inputs
            if folder == own_inputs and host.name not in idle_inputs:
                keep_all = SENDING
            items += host.remote(on_node.inputs, DISK_SECONDS)(folder, needed, keep_all, days, dry_run)
        return items

    stores = {host: f"{envs[host.name]}/store" for host in disks.hosts if leads(host, envs[host.name])}
    inputs = {host: own_inputs for host in disks.hosts if leads(host, own_inputs)}
    with holding.for_deleting(stores) as idle_stores, holding.for_deleting(inputs) as idle_inputs:
        needed, reason_to_keep_inputs = _in_use(disks, target)
        found = disks.each(prune_node)

    items: list[dict[str, Any]] = []
    for name, node_items in found.items():
        items += [{"node": name, **item} for item in node_items]
    freed = sum(item["bytes"] for item in items if not item["kept"])
    return {"dry_run": dry_run, "bytes": freed, "items": items, "errors": disks.errors()}


def _in_use(disks: Disks, target: Target) -> tuple[dict[str, str], str]:
    """Finds what `prune` must keep.

    Returns the reason for keeping each needed environment or input, by name, and a reason to keep all inputs,
    which is empty if there is none.
    """
    starting = runs.starting(target)  # first, since such a run may get its folder at any moment
    needs = disks.each(lambda host: host.remote(on_node.needs, DISK_SECONDS)(disks.runs_dirs(host)))
    runtimes = environment.locate(disks.inventory, disks.hosts)
    disks.failures |= runtimes.failures
    if disks.head_failed:
        raise failed(disks.failures, "nothing was deleted, since the head's runs cannot be read:")

    needed = {lock["name"]: "the inventory asks for it" for lock in runtimes.locks.values() if lock}
    for node_needs in needs.values():
        needed |= node_needs["names"]

    if starting:
        return needed, f"{starting[0].id} is starting, and may use it"
    return needed, _unseen_users(disks, needs)


def _unseen_users(disks: Disks, needs: dict[str, on_node.NamesInUse]) -> str:
    """Returns a reason to keep all inputs if another cluster may need them, and otherwise "".

    Clusters with the same `data_dir` share their inputs, and only a cluster's head knows which inputs that
    cluster needs.
    """
    cluster = disks.inventory.cluster
    uploader = disks.uploader
    if not uploader or cluster.storage or uploader.inputs_dir.startswith(f"{paths.HOME}/{cluster.name}/"):
        return ""

    with_head = {cluster.name}
    with_worker: set[str] = set()
    for node_needs in needs.values():
        with_head.update(node_needs["heads"])
        with_worker.update(node_needs["workers"])

    unseen = sorted(with_worker - with_head)
    if unseen:
        return f"the cluster {unseen[0]} may use it, and its head was not reached"
    return ""
