"""Puts models and data sets from Hugging Face or ModelScope on nodes.

A node downloads a model itself if it can. Otherwise the model is sent from another node or from the laptop.
"""

import base64
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.job import Job
from clusterctl.common.config.sources import MODELSCOPE, local_path, split_revision
from clusterctl.common.data import hub
from clusterctl.control import console
from clusterctl.control.ray import job_package
from clusterctl.control.runtimes import environment
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import Failures, Fleet, each, failed
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.passing import NodeTarget, pass_on
from clusterctl.control.ssh.transfer import Turns, send
from clusterctl.errors import BadInput, Error
from clusterctl.node.envs import hubs as on_node
from clusterctl.node.files import contents, copier, endpoints, file_io
from clusterctl.node.records import RuntimeSpec

DOWNLOAD_SECONDS = 12 * 3600
ORIGIN = ".clusterctl-origin"  # names the source of a data set's folder; sent last, to mark it complete
_HUB_CODE = ("__init__.py", "errors.py", "sources.py", "hub.py")
# The node downloads with common/data/hub.py, as a job does, so that it gets exactly the files that
# a job needs.
_DOWNLOAD = """
import base64, sys, tempfile
with tempfile.NamedTemporaryFile() as code:
    code.write(base64.b64decode(sys.argv[1]))
    code.flush()
    sys.path.insert(0, code.name)
    from clusterctl.common.data.hub import model_folder
    model_folder(sys.argv[2])
"""


def commit_of(inventory: Inventory, hosts: list[Host], job: Job, kind: str, source: str) -> str | None:
    """Chooses the commit of a Hugging Face model or data set that all nodes will load, or None if unknown.

    The first of `hosts` must be the head. For a model without a revision, a commit in the nodes' caches is
    preferred to asking the hub.
    """
    repo, revision = split_revision(source)
    runtimes = _runtimes(inventory, hosts)
    is_model = kind == contents.MODEL

    def read_cache(host: Host) -> on_node.Cached:
        env = _variables(inventory, host, job)
        return host.remote(on_node.cached)(repo, revision, env, runtimes.get(host.name))

    cached_commit = None
    if is_model:
        caches, _ = each(hosts, read_cache)
        cached_commit = _best_cached_commit([caches[host.name] for host in hosts if host.name in caches])
    if cached_commit and not revision:
        return cached_commit

    head = hosts[0]
    head_env = _variables(inventory, head, job)
    commit = head.remote(on_node.commit_here)(repo, revision, kind, head_env, runtimes.get(head.name))
    if commit or not is_model:
        return commit
    if cached_commit:
        return cached_commit
    return on_node.commit_here(repo, revision, kind, {})  # asks from the laptop


def _best_cached_commit(caches: list[on_node.Cached]) -> str | None:
    """Returns the first commit of a model that is complete in all nodes' caches, or else the first in any."""
    commits = [cache["commit"] for cache in caches if cache["commit"]]
    for commit in commits:
        if all(commit in cache["whole"] for cache in caches):
            return commit
    return commits[0] if commits else None


def send_missing_models(inventory: Inventory, fleet: Fleet, job: Job) -> None:
    """Before a job starts, sends its models to the nodes that lack them and cannot get them from the hub."""
    for table_name, key in [("model", "path"), ("reward", "model")]:
        table = getattr(job, table_name, None)
        source = getattr(table, key, None)
        if not source or local_path(source):
            continue

        reachable, _ = fleet.open_nodes(inventory, inventory.managed)  # a node that is down runs no job
        hosts = list(reachable.values())
        caches, _ = _inspect_caches(inventory, hosts, _runtimes(inventory, hosts), source, True, job)
        lacking = [host for host in hosts if host.name in caches and not caches[host.name]["whole"]]
        offline = [host for host in lacking if not caches[host.name]["online"]]

        failures = _distribute_model(hosts, offline, source, caches)
        if failures:
            title = f"the job is likely to fail, since {source} could not be sent:"
            console.warn(str(failed(failures, title)))

        commit = commit_in(source)
        if commit:
            _record_revision(lacking, caches, getattr(table, "revision", None), commit)


def commit_in(source: str) -> str | None:
    """Returns the commit hash in a Hugging Face id of the form ID@COMMIT, or None for any other id."""
    _, revision = split_revision(source)
    if revision and on_node.COMMIT.fullmatch(revision) and not source.startswith(MODELSCOPE):
        return revision
    return None


def _variables(inventory: Inventory, host: Host, job: Job | None) -> dict[str, str]:
    """Returns the environment variables for reaching a model hub from a node, with the job's hub tokens."""
    node_env = environment.variables(inventory, host.name)
    if job is None:
        return node_env

    job_env = {name: value for name, value in job.env.items() if name != "PATH"}
    tokens = {name: os.environ[name] for name in job.secrets if name in on_node.TOKENS and name in os.environ}
    return node_env | job_env | tokens


def model(inventory: Inventory, hosts: list[Host], source: str, check: bool) -> tuple[list[str], Failures]:
    """Puts a model in each node's hub cache. With `check`, only looks.

    Returns the names of the nodes that lacked the model, and the errors by node.
    """
    runtimes = _runtimes(inventory, hosts)
    caches, failures = _inspect_caches(inventory, hosts, runtimes, source, probe=not check)
    lacking = [host for host in hosts if host.name in caches and not caches[host.name]["whole"]]
    if lacking and not check:
        online = [host for host in lacking if caches[host.name]["online"] and host.name in runtimes]
        turns = Turns(online, {name: found["folder"] for name, found in caches.items()})
        fetched, _ = turns.run(lambda host: _download(host, source, runtimes[host.name]))
        still_lacking = [host for host in lacking if host.name not in fetched]
        failures |= _distribute_model(hosts, still_lacking, source, caches)
    return [host.name for host in lacking], failures


def _runtimes(inventory: Inventory, hosts: list[Host]) -> dict[str, RuntimeSpec]:
    """Returns the runtimes that exist on the nodes, or none at all if [runtime] is invalid on this laptop."""
    try:
        return environment.locate(inventory, hosts).runtimes
    except BadInput:  # a wheel in runtime.packages is not on this laptop, which only `up` needs
        return {}


def _inspect_caches(
    inventory: Inventory,
    hosts: list[Host],
    runtimes: dict[str, RuntimeSpec],
    source: str,
    probe: bool,
    job: Job | None = None,
) -> tuple[dict[str, Any], Failures]:
    """Asks each node whether its cache has the whole model and, with `probe`, if it can reach the hub."""
    repo, revision = split_revision(source.removeprefix(MODELSCOPE))
    modelscope = source.startswith(MODELSCOPE)

    def ask(host: Host) -> dict[str, Any]:
        env = _variables(inventory, host, job)
        return host.remote(on_node.look)(repo, modelscope, env, probe, runtimes.get(host.name), revision)

    return each(hosts, ask)


def _download(host: Host, source: str, runtime: RuntimeSpec) -> None:
    """Has a node download a model into its hub cache, using the Python of the node's runtime."""
    files = {name: file for name, file in job_package.our_code().items() if file.name in _HUB_CODE}
    code = base64.b64encode(job_package.archive(files)).decode()
    command = ["python", "-c", _DOWNLOAD, code, source]
    done = commands.run(host, command, env={}, seconds=DOWNLOAD_SECONDS, inside=runtime)
    if done.status:  # not final: the laptop may have the token or the hub client that the node lacks
        console.say(f"  {host.name} could not download the model: {done.tail(1)}", "dim")
        raise Error(done.tail(1))


def _distribute_model(
    hosts: list[Host], lacking: list[Host], source: str, caches: dict[str, Any]
) -> Failures:
    """Sends a model to the nodes in `lacking`, and returns the errors by node.

    If the model's id names a commit and one of `hosts` has it, it is copied from there. Otherwise the laptop
    sends it.
    """
    if not lacking:
        return {}
    holders = [host for host in hosts if host.name in caches and caches[host.name]["whole"]]
    holder = holders[0] if holders and commit_in(source) else None
    names = ", ".join(host.name for host in lacking)
    console.say(f"  Sending {source} from {holder.name if holder else 'here'} to {names}", "dim")
    if holder:
        return _copy_model(holder, lacking, {name: found["snapshot"] for name, found in caches.items()})
    return _send_model(lacking, source, caches)


def _copy_model(holder: Host, hosts: list[Host], snapshots: dict[str, str]) -> Failures:
    """Copies a model from the cache of the node `holder` to the caches of `hosts`.

    The data passes through the laptop only where the nodes cannot reach each other.
    """
    origin = NodeTarget(holder, snapshots[holder.name])
    source = endpoints.CopySource(origin.root, origin.remote)
    all_names = holder.remote(file_io.tree)(origin.root)
    names = _weights_last(name for name in all_names if "/" not in name)
    entries = source.describe(names)
    targets = {host: NodeTarget(host, snapshots[host.name]) for host in hosts}
    turns = Turns(hosts, snapshots)

    def deliver(target: NodeTarget) -> None:
        copier.copy(source, target, entries).require()

    pass_on([origin], [targets[host] for host in turns.first], names, deliver)
    _, failures = turns.run(lambda host: deliver(targets[host]))
    return failures


def _send_model(hosts: list[Host], source: str, caches: dict[str, Any]) -> Failures:
    """Downloads a model to the laptop, and sends it to the hub cache of each host."""
    try:
        snapshot = hub.model_folder(source)
    except hub.NotDownloaded as error:
        return {host.name: Error(error.laptop_message) for host in hosts}
    except Error as error:
        return {host.name: error for host in hosts}

    on_modelscope = source.startswith(MODELSCOPE)
    _, revision = split_revision(source)
    version = (revision or on_node.MODELSCOPE_MAIN) if on_modelscope else snapshot.name
    names = _weights_last(file.name for file in snapshot.iterdir() if file.is_file())
    files = {f"snapshots/{version}/{name}": snapshot / name for name in names}
    folders = {host.name: caches[host.name]["folder"] for host in hosts}
    _, failures = send(hosts, files, folders, mode=0o644)

    if not on_modelscope and not revision:
        _record_revision([host for host in hosts if host.name not in failures], caches, None, version)
    return failures


def _weights_last(names: Iterable[str]) -> list[str]:
    """Sorts a model's files with the weights last, since a cached model with weights counts as complete."""
    return sorted(names, key=lambda name: name.endswith((".safetensors", ".bin")))


def _record_revision(hosts: list[Host], caches: dict[str, Any], revision: str | None, commit: str) -> None:
    """Records in each node's hub cache that `revision`, or the default branch if None, points to `commit`."""
    each(hosts, lambda host: host.remote(on_node.name_commit)(caches[host.name]["folder"], revision, commit))


def dataset(hosts: list[Host], source: str, to: str, check: bool) -> tuple[list[str], Failures]:
    """Downloads a data set to the laptop, and sends its files unconverted to the folder `to` on each node.

    With `check`, only looks. Returns the names of the nodes that lacked the data set, and the errors by node.
    """
    origins, failures = each(hosts, lambda host: b"".join(host.remote(file_io.read)(f"{to}/{ORIGIN}")))
    lacking = [host for host in hosts if host.name in origins and origins[host.name] != source.encode()]

    if lacking and not check:
        folder = _data_folder(source)
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        with tempfile.NamedTemporaryFile(buffering=0) as origin:
            origin.write(source.encode())
            _, send_failures = send(lacking, files | {ORIGIN: Path(origin.name)}, to, mode=0o644)
        failures |= send_failures
    return [host.name for host in lacking], failures


def _data_folder(source: str) -> Path:
    """Downloads a data set from its hub to the laptop's cache, and returns the folder."""
    if source.startswith(MODELSCOPE):
        return hub.modelscope_data_folder(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, repo_type="dataset"))
    except Exception as error:  # the errors of the hub client, its HTTP library and the OS share no base
        raise hub.hub_failure(f"the data set {source}", error) from None
