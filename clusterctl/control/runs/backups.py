"""Says where a run's backups go, and brings its latest history to the head: a backup, or a former head's."""

import json
import re
from collections.abc import Iterator
from functools import partial

from clusterctl.common.config import job_classes, keys, sources
from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import CopiesSpec
from clusterctl.control import console
from clusterctl.control.runs import comparison
from clusterctl.control.runs.histories import HistoryScan, runs_dir, unreachable_error
from clusterctl.control.runs.runs import Run, refresh
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal
from clusterctl.node.files import copier, endpoints, file_io
from clusterctl.node.runs import histories, history_order, run_backups, run_models, working_copy
from clusterctl.node.runs.histories import ASIDE, BACKUP, FOLDER, History
from clusterctl.node.runs.history_order import Position

DISK_SECONDS = 3600  # for a node to checksum a copy
# The folder of an input that `submit` put on the nodes: a large one, or another run's model.
_UPLOADED = re.compile(rf".*/(inputs/[0-9a-f]{{12}}(?=/)|{re.escape(run_models.SNAPSHOTS)}/[^/]+/[^/]+)")


def spec_for(inventory: Inventory, job: Job) -> CopiesSpec | None:
    """Says where the runner keeps copies. They go only to nodes from which `restore` can read them."""
    if inventory.cluster.storage or inventory.cluster.address:
        return None
    if not isinstance(job, TrainJob) or not job.is_builtin or job.checkpoint.copies == 1:
        return None
    folders = {name: runs_dir(inventory, name) for name in inventory.managed if name != inventory.head}
    return {"count": job.checkpoint.copies - 1, "folders": folders} if folders else None


def bring_to_head(target: Target, run: Run) -> Run:
    """Make the latest history of an ended run its folder on the head. Its other folders are set aside."""
    if not target.histories or run.live or not run.has_folder:
        return run
    scan = target.histories.scan()
    named = scan.names().get(run.id)
    if named and named["run"] != run.id:
        raise BadInput(
            f"{run.id} can be fetched or removed; to resume the latest history, name {named['run']}"
        )
    found = scan.runs.get(run.id)
    if found and not found[0]["running"]:
        restored = _restore_latest(target, scan, found)
        if _set_others_aside(scan, found) or restored or named:
            target.histories.scan(scan.unreachable)
        if restored:
            _recover_inputs(target, run.id, scan.hosts[scan.head], [*scan.hosts.values()])
    return refresh(target, run)


def _restore_latest(target: Target, scan: HistoryScan, found: list[History]) -> bool:
    """Passes over damaged backups. Returns False if the head's own folder is the latest that is whole."""
    for name, error in () if scan.is_head_folder(found[0]) else scan.unreachable.items():
        console.warn(f"{name} may hold later work of {found[0]['run']}, and cannot be asked: {error}")
    for one in found:
        if scan.is_head_folder(one):
            break
        if one["node"] in scan.unreachable:
            raise unreachable_error(one, scan.unreachable[one["node"]])
        what = "its copy" if one["kind"] == BACKUP else "its folder"
        step = Position._make(one["position"]).step
        console.say(f"Restoring {one['run']} from {what}{f' of step {step}' * bool(step)} on {one['node']}")
        try:
            _adopt(target, scan, one, found)
            return True
        except Error as error:
            discredit = scan.hosts[one["node"]].remote(histories.discredit, DISK_SECONDS)
            if one is found[-1] or one["kind"] != BACKUP or not discredit(one):
                raise Error(f"{one['run']} cannot be restored from {one['node']}: {error}") from None
            console.warn(f"the copy on {one['node']} cannot be used: {error}")
    return False


def _adopt(target: Target, scan: HistoryScan, latest: History, found: list[History]) -> None:
    head = scan.hosts[scan.head]
    path = f"{target.store.root}/{latest['run']}"
    generation = 1 + max(one["state"].get("generation", 0) for one in found)
    state = history_order.moved(latest["state"], Position._make(latest["position"]), generation)
    state.pop("revision", None)
    replaced = next((one["identity"] for one in found if scan.is_head_folder(one)), None)
    staged = _stage(scan.hosts[latest["node"]], latest, head, path)
    head.remote(working_copy.make_way)(path, staged, head.name)
    head.remote(histories.adopt, DISK_SECONDS)(staged, path, state | {"cluster": target.cluster}, replaced)
    if latest["kind"] == BACKUP and latest["node"] == head.name:
        head.remote(file_io.delete, DISK_SECONDS)(
            f"{target.store.root}/{run_backups.BACKUPS}/{latest['run']}"
        )


def _stage(host: Host, latest: History, head: Host, path: str) -> str:
    """Returns a folder on the head that holds the history, checked in full."""
    if host is head and latest["kind"] == ASIDE:
        return latest["path"]
    if host is head:
        return head.remote(histories.link_backup, DISK_SECONDS)(latest, path)
    staged = head.remote(histories.staging)(path, f"{latest['identity']}-{latest['state']['submission']}")
    if latest["kind"] == BACKUP:
        entries = host.remote(histories.backup_entries)(latest["path"])
    else:
        entries = endpoints.CopySource(latest["path"], host.remote).entries()
    _copy(host, latest["path"], head, staged, {n: e for n, e in entries.items() if n not in protocol.PRIVATE})
    if not host.remote(histories.is_unchanged)(latest):
        raise Error("it was changed meanwhile; try again")
    return staged


def _set_others_aside(scan: HistoryScan, found: list[History]) -> bool:
    """A command on a former head would take that folder for the run's own. Returns whether there was one."""
    others = [
        one for one in found if one["kind"] == FOLDER and not (scan.is_head_folder(one) or one["running"])
    ]
    for one in others:
        host = scan.hosts.get(one["node"])
        if host:
            host.remote(histories.set_aside)(one["path"], one["identity"])
    return bool(others)


def bring_snapshot(target: Target, run_id: str, path: str) -> None:
    """A snapshot is made beside its run, which may lie on a former head. Jobs take it from the head."""
    if target.histories and (latest := target.histories.named(run_id)):
        hosts = map(target.histories.host, (latest["node"], target.histories.inventory.head))
        _spread(f"the model of {run_id}", path, [*hosts])


def _recover_inputs(target: Target, run_id: str, head: Host, hosts: list[Host]) -> None:
    """Copy the inputs that `submit` put on the nodes to those that lack them, and name what is missing."""
    job = comparison.stored_job(target.store, run_id).get("job", {})
    spread_inputs(job, hosts, with_snapshots=True)
    for key, path in _on_nodes(job):
        if not head.remote(run_backups.exists)(path):
            console.warn(
                f"{key} is {sources.ON_NODE}{path}, which the head {head.name} lacks; put it there, or "
                f"name it anew with --set {key}=PATH"
            )


def spread_inputs(job: dict[str, object], hosts: list[Host], with_snapshots: bool = False) -> None:
    """Copy the inputs that an earlier submit put on the nodes to those that lack them.

    A node takes another run's model from the head by itself, as long as the head has its snapshot.
    """
    for key, path in _on_nodes(job):
        uploaded = _UPLOADED.match(path)
        if uploaded and (with_snapshots or run_models.SNAPSHOTS not in uploaded[1]):
            _spread(key, uploaded[0], hosts)


def _spread(key: str, path: str, hosts: list[Host]) -> None:
    """The input is whole on a node before it gets its name there."""
    trees = {host: host.remote(file_io.tree)(path) for host in hosts}
    donor = max(trees, key=lambda host: sum(size for size, _ in trees[host].values()))
    for host in hosts:
        if trees[donor] and not host.remote(file_io.tree)(path):  # it may share the disk of the one before
            console.say(f"Copying {key} from {donor.name} to {host.name}")
            staged = host.remote(histories.staging)(path)
            _copy(donor, path, host, staged, endpoints.CopySource(path, donor.remote).entries())
            host.remote(histories.install)(staged, path)


def _on_nodes(job: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Yields the key and the path of each input that the job reads from the nodes."""
    for key, marker in keys.marked(job_classes.stored_class(job), keys.NamesInput).items():
        for place, value in keys.flatten({key: keys.value_at(job, key)}):
            for source in value if isinstance(value, list) else [value]:
                if isinstance(source, str) and source.startswith(sources.ON_NODE):
                    yield place, marker.path_in(source.removeprefix(sources.ON_NODE))
    for path in re.findall(
        rf'[" ]{sources.ON_NODE}([~/][^\s"\[;]*)', json.dumps(job.get("pip"), ensure_ascii=False)
    ):
        yield "pip", path


def _copy(source: Host, path: str, target: Host, to: str, entries: endpoints.Entries) -> None:
    """Nodes need not reach each other by SSH, so the files pass through this machine."""
    origin = endpoints.CopySource(path, partial(source.remote, wait=DISK_SECONDS))
    destination = endpoints.CopyTarget(to, partial(target.remote, wait=DISK_SECONDS))
    size = sum(entry["size"] for entry in copier.of_kind(entries, "file").values())
    try:
        with console.bytes_bar(f"Copying to {target.name}", size) as advance:
            copier.copy(origin, destination, entries, verify=True, advance=advance).require()
    except Refusal as error:
        raise Error(f"its {error}") from None
