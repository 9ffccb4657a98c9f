"""Chooses the nodes for a run's backups, and restores a run on the head.

A run is restored from its latest history, which is either a backup or its run folder on a former head.
"""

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

DISK_SECONDS = 3600  # for a node to checksum a backup

# Matches the folder of an input that `submit` put on the nodes: a large input, or another run's model.
_UPLOADED = re.compile(rf".*/(inputs/[0-9a-f]{{12}}(?=/)|{re.escape(run_models.SNAPSHOTS)}/[^/]+/[^/]+)")
# Matches a path on the nodes within the JSON text of a job's `pip`.
_PIP_PATH = re.compile(rf'[" ]{sources.ON_NODE}([~/][^\s"\[;]*)')


def spec_for(inventory: Inventory, job: Job) -> CopiesSpec | None:
    """Returns how many backups the runner keeps of a job and on which nodes, or None if it keeps none.

    Backups go only to nodes that clusterctl reaches by SSH, since a restore has to read them there.
    """
    if inventory.cluster.storage or inventory.cluster.address:
        return None
    if not isinstance(job, TrainJob) or not job.is_builtin or job.checkpoint.copies == 1:
        return None

    folders = {name: runs_dir(inventory, name) for name in inventory.managed if name != inventory.head}
    if not folders:
        return None
    return {"count": job.checkpoint.copies - 1, "folders": folders}


def bring_to_head(target: Target, run: Run) -> Run:
    """Makes the latest history of an ended run its folder on the head, and returns the refreshed run.

    The run's folders on other nodes are set aside.
    """
    if not target.histories or run.live or not run.has_folder:
        return run

    scan = target.histories.scan()
    named = scan.names().get(run.id)
    if named and named["run"] != run.id:
        raise BadInput(
            f"{run.id} can only be fetched or removed; to resume the latest history, name {named['run']}"
        )

    versions = scan.runs.get(run.id)
    if versions and not versions[0]["running"]:
        restored = _restore_latest(target, scan, versions)
        set_aside = _set_others_aside(scan, versions)
        if set_aside or restored or named:
            target.histories.scan(scan.unreachable)  # updates the head's cached scan
        if restored:
            _recover_inputs(target, run.id, scan.hosts[scan.head], list(scan.hosts.values()))
    return refresh(target, run)


def _restore_latest(target: Target, scan: HistoryScan, versions: list[History]) -> bool:
    """Restores a run on the head from the latest of its histories, and skips backups that are damaged.

    Returns False, and restores nothing, if the head's own folder is the latest undamaged history.
    """
    if not scan.is_head_folder(versions[0]):
        for name, error in scan.unreachable.items():
            console.warn(f"{name} may hold later work of {versions[0]['run']}, and cannot be asked: {error}")

    for history in versions:
        if scan.is_head_folder(history):
            break
        node = history["node"]
        if node in scan.unreachable:
            raise unreachable_error(history, scan.unreachable[node])

        console.say(f"Restoring {history['run']} from {_describe(history)}")
        try:
            _adopt(target, scan, history, versions)
            return True
        except Error as error:
            discredit = scan.hosts[node].remote(histories.discredit, DISK_SECONDS)
            if history is versions[-1] or history["kind"] != BACKUP or not discredit(history):
                raise Error(f"{history['run']} cannot be restored from {node}: {error}") from None
            console.warn(f"the backup on {node} cannot be used: {error}")
    return False


def _describe(history: History) -> str:
    """Describes a history for a message, as in "the backup of step 40 on n2"."""
    text = "the backup" if history["kind"] == BACKUP else "its folder"
    step = Position._make(history["position"]).step
    if step:
        text += f" of step {step}"
    return f"{text} on {history['node']}"


def _adopt(target: Target, scan: HistoryScan, latest: History, versions: list[History]) -> None:
    """Installs the history `latest` as the run's folder on the head, ranked after all of `versions`."""
    head = scan.hosts[scan.head]
    path = f"{target.store.root}/{latest['run']}"

    generation = 1 + max(history["state"].get("generation", 0) for history in versions)
    state = history_order.moved(latest["state"], Position._make(latest["position"]), generation)
    state.pop("revision", None)
    replaced = next((history["identity"] for history in versions if scan.is_head_folder(history)), None)

    staged = _stage(scan.hosts[latest["node"]], latest, head, path)
    head.remote(working_copy.make_way)(path, staged, head.name)
    head.remote(histories.adopt, DISK_SECONDS)(staged, path, state | {"cluster": target.cluster}, replaced)

    if latest["kind"] == BACKUP and latest["node"] == head.name:
        backup = f"{target.store.root}/{run_backups.BACKUPS}/{latest['run']}"
        head.remote(file_io.delete, DISK_SECONDS)(backup)


def _stage(host: Host, latest: History, head: Host, path: str) -> str:
    """Puts a verified copy of a history, which is on `host`, in a folder on the head. Returns that folder."""
    if host is head and latest["kind"] == ASIDE:
        return latest["path"]
    if host is head:
        return head.remote(histories.link_backup, DISK_SECONDS)(latest, path)

    staged = head.remote(histories.staging)(path, f"{latest['identity']}-{latest['state']['submission']}")
    if latest["kind"] == BACKUP:
        entries = host.remote(histories.backup_entries)(latest["path"])
    else:
        entries = endpoints.CopySource(latest["path"], host.remote).entries()
    entries = {name: entry for name, entry in entries.items() if name not in protocol.PRIVATE}

    _copy(host, latest["path"], head, staged, entries)
    if not host.remote(histories.is_unchanged)(latest):
        raise Error("the run's files changed while they were being copied; try again")
    return staged


def _set_others_aside(scan: HistoryScan, versions: list[History]) -> bool:
    """Sets aside a run's folders on former heads, and returns True if it has any that are not running.

    Otherwise a command that is sent to a former head would take the old folder for the run's current one.
    """
    others = [
        history
        for history in versions
        if history["kind"] == FOLDER and not scan.is_head_folder(history) and not history["running"]
    ]
    for history in others:
        host = scan.hosts.get(history["node"])
        if host:
            host.remote(histories.set_aside)(history["path"], history["identity"])
    return bool(others)


def bring_snapshot(target: Target, run_id: str, path: str) -> None:
    """Copies the snapshot of a run's model, at `path`, to the head if the run is stored on another node.

    A snapshot is made on the node that holds its run, but jobs take it from the head.
    """
    if not target.histories:
        return

    latest = target.histories.named(run_id)
    if latest:
        holder = target.histories.host(latest["node"])
        head = target.histories.host(target.histories.inventory.head)
        _spread(f"the model of {run_id}", path, [holder, head])


def _recover_inputs(target: Target, run_id: str, head: Host, hosts: list[Host]) -> None:
    """Copies a restored run's uploaded inputs to the nodes that lack them, and warns of missing inputs."""
    job = comparison.stored_job(target.store, run_id).get("job", {})
    spread_inputs(job, hosts, with_snapshots=True)

    for key, path in _inputs_on_nodes(job):
        if not head.remote(run_backups.exists)(path):
            console.warn(
                f"{key} is {sources.ON_NODE}{path}, which the head {head.name} lacks; put it there, or "
                f"give another path with --set {key}=PATH"
            )


def spread_inputs(job: dict[str, object], hosts: list[Host], with_snapshots: bool = False) -> None:
    """Copies the inputs that an earlier submit uploaded for a job to the nodes that lack them.

    Snapshots of other runs' models are skipped unless `with_snapshots` is set, since a node gets them from
    the head by itself, as long as the head has them.
    """
    for key, path in _inputs_on_nodes(job):
        uploaded = _UPLOADED.match(path)
        if uploaded and (with_snapshots or run_models.SNAPSHOTS not in uploaded[1]):
            _spread(key, uploaded[0], hosts)


def _spread(label: str, path: str, hosts: list[Host]) -> None:
    """Copies the folder `path` from the node that has the most of it to each node that has none of it.

    The folder gets its final name on a node only once it is complete. `label` names it in the output.
    """
    trees = {host: host.remote(file_io.tree)(path) for host in hosts}
    source = max(trees, key=lambda host: sum(size for size, _ in trees[host].values()))
    if not trees[source]:
        return

    for host in hosts:
        if host.remote(file_io.tree)(path):  # asked again, since it may share a disk with an earlier node
            continue
        console.say(f"Copying {label} from {source.name} to {host.name}")
        staged = host.remote(histories.staging)(path)
        entries = endpoints.CopySource(path, source.remote).entries()
        _copy(source, path, host, staged, entries)
        host.remote(histories.install)(staged, path)


def _inputs_on_nodes(job: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Yields the key and the path of each input that the job reads from the nodes."""
    markers = keys.marked(job_classes.stored_class(job), keys.NamesInput)
    for key, marker in markers.items():
        for full_key, value in keys.flatten({key: keys.value_at(job, key)}):
            listed = value if isinstance(value, list) else [value]
            for source in listed:
                if isinstance(source, str) and source.startswith(sources.ON_NODE):
                    yield full_key, marker.path_in(source.removeprefix(sources.ON_NODE))

    pip_text = json.dumps(job.get("pip"), ensure_ascii=False)
    for path in _PIP_PATH.findall(pip_text):
        yield "pip", path


def _copy(from_host: Host, from_path: str, to_host: Host, to_path: str, entries: endpoints.Entries) -> None:
    """Copies files from one node to another through this machine, since nodes need no SSH to each other."""
    origin = endpoints.CopySource(from_path, partial(from_host.remote, wait=DISK_SECONDS))
    destination = endpoints.CopyTarget(to_path, partial(to_host.remote, wait=DISK_SECONDS))
    size = sum(entry["size"] for entry in copier.of_kind(entries, "file").values())
    try:
        with console.bytes_bar(f"Copying to {to_host.name}", size) as advance:
            copier.copy(origin, destination, entries, verify=True, advance=advance).require()
    except Refusal as error:
        raise Error(f"its {error}") from None
