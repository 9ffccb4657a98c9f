"""Implements `du`, which reports the disk space that the cluster uses on each node and for each run."""

from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import Any

from clusterctl.control.cluster.disk.nodes import DISK_SECONDS, Disks
from clusterctl.control.runs import runs
from clusterctl.control.runs.target import Target
from clusterctl.control.runtimes import environment
from clusterctl.control.ssh.host import Host
from clusterctl.node.envs import hubs
from clusterctl.node.files import file_io
from clusterctl.node.runs import disk

OF_RUNS = (disk.RUNS, disk.CHECKPOINTS, disk.BACKUP_KIND)
KINDS = (*OF_RUNS, "inputs", "environments", "caches", "temporary")
ONLY_COPY = "LOST"  # the status shown for a run that the head does not have


def du(disks: Disks, target: Target | None) -> dict[str, Any]:
    """Measures the cluster's disk usage, and returns the document that `du --json` prints.

    `target` is None if the head cannot be reached.
    """
    folders = disks.each(lambda host: _folders(disks, host))
    leaders = disks.leaders(folders)

    def measure(host: Host) -> tuple[disk.Usage, int, list[str]]:
        """Returns the usage of the folders that the node leads, its free bytes, and its other leaders."""
        leader = leaders[host.name]
        own = {folder: kind for folder, kind in folders[host.name].items() if leader[folder] == host.name}
        place = disks.inventory.cluster.storage or disks.inventory.data_dir(host.name)
        usage = host.remote(disk.usage, DISK_SECONDS)(None, own)
        free = host.remote(file_io.free_bytes)(place)
        return usage, free, sorted({*leader.values()} - {host.name})

    measured = disks.each(measure)
    if target and disks.inventory.cluster.address:
        store = target.store
        usage = store.remote(disk.usage, DISK_SECONDS)("", {store.root: disk.RUNS})
        measured = {"head": (usage, store.remote(file_io.free_bytes)(""), [])} | measured

    nodes = []
    for name, (usage, free, shared) in measured.items():
        sizes = dict.fromkeys(KINDS, 0) | usage["kinds"]
        nodes.append({"name": name, **sizes, "free": free, "shares_with": shared})

    by_run = _by_run(disks, target, [usage for usage, _, _ in measured.values()])
    return {"nodes": nodes, "runs": by_run, "errors": disks.errors()}


def _folders(disks: Disks, host: Host) -> dict[str, str]:
    """Returns the folders to measure on a node, each with its kind, such as "inputs" or "caches".

    The run folders come first, so that a file which is hard-linked from another folder counts for its run.
    """
    inventory = disks.inventory
    found = {} if inventory.cluster.address else dict.fromkeys(disks.runs_dirs(host), disk.RUNS)
    found |= dict.fromkeys(disks.inputs_dirs, "inputs")
    found[environment.folder(inventory, host)] = "environments"

    env = environment.variables(inventory, host.name)
    runtime = environment.users_runtime(inventory, host.name)
    for modelscope in (False, True):
        model = host.remote(hubs.look)("any/model", modelscope, env, False, runtime)["folder"]
        found[str(PurePosixPath(model).parent)] = "caches"
    return found | {host.remote(disk.ray_folder)(inventory.cluster.name): "temporary"}


def _by_run(disks: Disks, target: Target | None, usages: list[disk.Usage]) -> list[dict[str, Any]]:
    """Returns one row for each run, with its disk usage summed over all nodes, the largest run first."""
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for usage in usages:
        for run_id, by_kind in usage["runs"].items():
            sizes[run_id].update(by_kind)

    listed = {run.id: run for run in runs.list_runs(target)} if target else {}
    unlisted = sizes.keys() - listed.keys()
    owners = disks.backup_owners() if unlisted else {}

    rows = []
    for run_id, size in sorted(sizes.items(), key=lambda item: -item[1].total()):
        run = listed.get(run_id)
        owner = run.owner if run else owners.get(run_id)
        status = run.status if run else None
        only_backups = size.total() == size[disk.BACKUP_KIND]
        if target and (run or run_id in owners) and only_backups:
            status = ONLY_COPY

        row = {"id": run_id, "owner": owner, "status": status, "bytes": size.total()}
        rows.append(row | {kind: size[kind] for kind in OF_RUNS[1:]})
    return rows
