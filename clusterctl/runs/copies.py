"""Says where a run's second copies go, and brings it back from one after its head's disk was lost."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from clusterctl import console
from clusterctl.config import sources
from clusterctl.config.external import flatten
from clusterctl.config.inventory import Inventory
from clusterctl.config.job import Job
from clusterctl.config.ppo import PpoJob
from clusterctl.errors import BadInput, Error
from clusterctl.node import files, run_copies, run_models, run_state
from clusterctl.node.run_copies import CopyManifest
from clusterctl.remote.fleet import Fleet, each
from clusterctl.remote.host import Host
from clusterctl.runfolder.spec import CopiesSpec
from clusterctl.runs import history
from clusterctl.runs.runs import Target
from clusterctl.runs.store import SshStore

DISK_SECONDS = 3600  # for a node to checksum a copy
# The folder of an input that `submit` put on the nodes: a large one, or another run's model.
_UPLOADED = re.compile(rf".*/(inputs/[0-9a-f]{{12}}(?=/)|{re.escape(run_models.SNAPSHOTS)}/[^/]+/[^/]+)")


class FoundCopy(NamedTuple):
    host: Host
    run: str
    folder: str
    manifest: CopyManifest


def spec_for(inventory: Inventory, job: Job) -> CopiesSpec | None:
    """Says where the runner keeps copies. They go only to nodes from which `restore` can read them."""
    if inventory.cluster.storage or inventory.cluster.address:
        return None
    if not isinstance(job, PpoJob) or job.engine != "builtin" or job.checkpoint.copies == 1:
        return None
    folders = {name: folder(inventory, name) for name in inventory.managed if name != inventory.head}
    return {"count": job.checkpoint.copies - 1, "folders": folders} if folders else None


def restore(inventory: Inventory, fleet: Fleet, target: Target, run_id: str) -> bool:
    """Make the newest whole copy on any node an ended run on the head. Returns False if there is none.

    `run_id` may be the start of an ID.
    """
    if not run_id or inventory.cluster.storage or not isinstance(target.store, SshStore):
        return False
    head, root = target.store.host, target.store.root
    hosts, silent = fleet.open_nodes(inventory, inventory.managed)
    held, failures = each(
        hosts.values(), lambda h: h.remote(run_copies.find)(folder(inventory, h.name), run_id)
    )
    for name, error in (silent | failures).items():
        console.warn(f"{name} may hold a copy of {run_id} that cannot be read: {error}")
    found = [FoundCopy(hosts[name], *copy) for name, copies in held.items() for copy in copies]
    found = [copy for copy in found if copy.run == run_id] or found
    if len(ids := sorted({copy.run for copy in found})) > 1:
        raise BadInput(f"{run_id!r} could be any of {', '.join(ids)}, of which nodes hold copies; name one")
    found.sort(
        key=lambda c: (c.manifest["state"]["attempt"], c.manifest["step"], c.host is head), reverse=True
    )
    for copy in found:
        console.say(f"Restoring {copy.run} from its copy of step {copy.manifest['step']} on {copy.host.name}")
        try:
            _adopt(copy, head, f"{root}/{copy.run}", target.cluster)
        except Error as error:
            if copy is found[-1]:
                raise Error(f"{copy.run} cannot be restored from {copy.host.name}: {error}") from None
            console.warn(f"the copy on {copy.host.name} cannot be used: {error}")
            continue
        head.remote(files.delete, DISK_SECONDS)(f"{root}/{run_copies.COPIES}/{copy.run}")
        _recover_inputs(target, copy.run, head, [hosts[name] for name in held])
        return True
    return False


def folder(inventory: Inventory, node: str) -> str:
    """The runs folder that `node` would have as the head, without shared storage."""
    return f"{inventory.data_dir(node).rstrip('/')}/runs"


def _adopt(copy: FoundCopy, head: Host, path: str, cluster: str | None) -> None:
    copied, step = copy.manifest["files"], copy.manifest["step"]
    message = f"its head lost it; this is its copy of step {step}, from {copy.host.name}"
    state = copy.manifest["state"] | {"status": run_state.FAILED, "message": message, "cluster": cluster}
    with _staged(head, path) as staging:
        if copy.host is head:
            head.remote(run_copies.link_all, DISK_SECONDS)(copy.folder, [*copied], staging)
        else:
            _relay(
                copy.host, copy.folder, {name: file["size"] for name, file in copied.items()}, head, staging
            )
        if damaged := head.remote(run_copies.damaged, DISK_SECONDS)(staging, copied):
            raise Error(f"its {damaged[0]} is damaged")
        head.remote(files.write)(f"{staging}/{run_state.COPY}", json.dumps(state).encode())


def _recover_inputs(target: Target, run_id: str, head: Host, hosts: list[Host]) -> None:
    """Copy the inputs that `submit` put on the nodes to those that lack them, and name what is missing."""
    job = history.stored_job(target.store, run_id).get("job", {})
    for key, path in _on_nodes(job):
        if uploaded := _UPLOADED.match(path):
            trees = {host: host.remote(files.tree)(uploaded[0]) for host in hosts}
            donor = max(trees, key=lambda host: sum(size for size, _ in trees[host].values()))
            sizes = {name: size for name, (size, _) in trees[donor].items()}
            for host in (host for host in hosts if sizes and not trees[host]):
                console.say(f"Copying {key} from {donor.name} to {host.name}")
                with _staged(host, uploaded[0]) as staging:
                    _relay(donor, uploaded[0], sizes, host, staging)
        if not head.remote(run_copies.exists)(path):
            console.warn(
                f"{key} is {sources.ON_NODE}{path}, which the head {head.name} lacks; put it there, or "
                f"name it anew with --set {key}=PATH"
            )


def _on_nodes(job: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Yields the key and the path of each input that the job reads from the nodes."""
    for key, value in flatten({table: job.get(table) for table in ("model", "data", "reward", "agent")}):
        for source in value if isinstance(value, list) else [value]:
            if isinstance(source, str) and source.startswith(sources.ON_NODE):
                path = source.removeprefix(sources.ON_NODE)
                yield key, path.rpartition(":")[0] if key in ("reward.function", "agent.class") else path
    for path in re.findall(
        rf'[" ]{sources.ON_NODE}([~/][^\s"\[;]*)', json.dumps(job.get("pip"), ensure_ascii=False)
    ):
        yield "pip", path


@contextmanager
def _staged(host: Host, path: str) -> Iterator[str]:
    """Yields a folder to fill, which becomes `path` after the block."""
    parent, _, name = path.rpartition("/")
    staging = f"{parent}/.restoring-{name}-{secrets.token_hex(4)}"
    host.remote(run_copies.make_private)(staging)
    try:
        yield staging
        host.remote(run_copies.rename)(staging, path)
    finally:
        host.remote(files.delete, DISK_SECONDS)(staging)


def _relay(source: Host, path: str, sizes: dict[str, int], target: Host, to: str) -> None:
    """Nodes need not reach each other by SSH, so the files pass through this machine."""

    def pieces(name: str) -> Iterable[bytes]:
        return source.remote(files.read)(f"{path}/{name}")

    with console.bytes_bar(f"Copying to {target.name}", sum(sizes.values())) as advance:
        for parts, data in run_copies.batches(sizes, pieces):
            target.remote(run_copies.append, DISK_SECONDS)(to, parts, data)
            advance(len(data))
