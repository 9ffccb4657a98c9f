"""Puts models and data sets on nodes. A node downloads a model if it can; else it is sent one."""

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
from clusterctl.node.files import contents, copier, file_io
from clusterctl.node.records import RuntimeSpec

DOWNLOAD_SECONDS = 12 * 3600
ORIGIN = ".clusterctl-origin"  # in a data set's folder; it arrives last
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
    """Returns the commit of a source on Hugging Face for all of `hosts` to load, of which the head is first.

    A model with no revision is taken from the nodes' caches if it can be, at a commit that all of them have.
    """
    repo, revision = split_revision(source)
    runtimes, head = _runtimes(inventory, hosts), hosts[0]

    def cached(host: Host) -> on_node.Cached:
        env = _variables(inventory, host, job)
        return host.remote(on_node.cached)(repo, revision, env, runtimes.get(host.name))

    seen = each(hosts, cached)[0] if kind == contents.MODEL else {}
    named = [commit for host in hosts if host.name in seen and (commit := seen[host.name]["commit"])]
    on_all = [commit for commit in named if all(commit in found["whole"] for found in seen.values())]
    in_caches = next(iter(on_all + named), None)
    if in_caches and not revision:
        return in_caches
    ask_head = head.remote(on_node.commit_here)
    commit = ask_head(repo, revision, kind, _variables(inventory, head, job), runtimes.get(head.name))
    if kind != contents.MODEL:
        return commit
    return commit or in_caches or on_node.commit_here(repo, revision, kind, {})


def supply(inventory: Inventory, fleet: Fleet, job: Job) -> None:
    """Before a job starts, sends its models to the nodes that lack them and cannot get them from the hub."""
    for table, key in [("model", "path"), ("reward", "model")]:
        source = getattr(getattr(job, table, None), key, None)
        if not source or local_path(source):
            continue
        hosts = list(
            fleet.open_nodes(inventory, inventory.managed)[0].values()
        )  # one that is down runs no job
        seen, _ = _look(inventory, hosts, _runtimes(inventory, hosts), source, True, job)
        cut_off = {name for name, found in seen.items() if not found["whole"] and not found["online"]}
        failures = _fill(hosts, [host for host in hosts if host.name in cut_off], source, seen)
        if failures:
            title = f"the job is likely to fail, since {source} could not be sent:"
            console.warn(str(failed(failures, title)))
        commit = commit_in(source)
        if commit:
            asked = getattr(getattr(job, table), "revision", None)
            new = [host for host in hosts if host.name in seen and not seen[host.name]["whole"]]
            _name_commit(new, seen, asked, commit)


def commit_in(source: str) -> str | None:
    """Returns the commit of a source that is spelt ID@COMMIT."""
    revision = split_revision(source)[1]
    return (
        revision
        if revision and on_node.COMMIT.fullmatch(revision) and not source.startswith(MODELSCOPE)
        else None
    )


def _variables(inventory: Inventory, host: Host, job: Job | None) -> dict[str, str]:
    """Returns the variables that a job's hub clients get on a node, with its token."""
    own = environment.variables(inventory, host.name)
    if job is None:
        return own
    tokens = {name: os.environ[name] for name in job.secrets if name in on_node.TOKENS and name in os.environ}
    return own | {name: value for name, value in job.env.items() if name != "PATH"} | tokens


def model(inventory: Inventory, hosts: list[Host], source: str, check: bool) -> tuple[list[str], Failures]:
    """Puts a model in each node's cache. Returns the nodes that lacked it."""
    runtimes = _runtimes(inventory, hosts)
    seen, failures = _look(inventory, hosts, runtimes, source, probe=not check)
    lacking = [host for host in hosts if host.name in seen and not seen[host.name]["whole"]]
    if lacking and not check:
        able = [host for host in lacking if seen[host.name]["online"] and host.name in runtimes]
        turns = Turns(able, {name: found["folder"] for name, found in seen.items()})
        fetched, _ = turns.run(lambda host: _download(host, source, runtimes[host.name]))
        failures |= _fill(hosts, [host for host in lacking if host.name not in fetched], source, seen)
    return [host.name for host in lacking], failures


def _runtimes(inventory: Inventory, hosts: list[Host]) -> dict[str, RuntimeSpec]:
    try:
        return environment.locate(inventory, hosts).runtimes
    except BadInput:  # a wheel in runtime.packages is not on this laptop, which only `up` needs
        return {}


def _look(
    inventory: Inventory,
    hosts: list[Host],
    runtimes: dict[str, RuntimeSpec],
    source: str,
    probe: bool,
    job: Job | None = None,
) -> tuple[dict[str, Any], Failures]:
    repo, revision = split_revision(source.removeprefix(MODELSCOPE))
    modelscope = source.startswith(MODELSCOPE)

    def ask(host: Host) -> dict[str, Any]:
        env = _variables(inventory, host, job)
        return host.remote(on_node.look)(repo, modelscope, env, probe, runtimes.get(host.name), revision)

    return each(hosts, ask)


def _download(host: Host, source: str, runtime: RuntimeSpec) -> None:
    files = {name: file for name, file in job_package.our_code().items() if file.name in _HUB_CODE}
    command = ["python", "-c", _DOWNLOAD, base64.b64encode(job_package.archive(files)).decode(), source]
    done = commands.run(host, command, env={}, seconds=DOWNLOAD_SECONDS, inside=runtime)
    if done.status:  # this machine may have the login or the client that the node lacks
        console.say(f"  {host.name} could not download it: {done.tail(1)}", "dim")
        raise Error(done.tail(1))


def _fill(hosts: list[Host], lacking: list[Host], source: str, seen: dict[str, Any]) -> Failures:
    """Gives the model to `lacking`, from one of `hosts` that has its commit, or else from this machine."""
    if not lacking:
        return {}
    holders = [host for host in hosts if host.name in seen and seen[host.name]["whole"]]
    holder = holders[0] if holders and commit_in(source) else None
    names = ", ".join(host.name for host in lacking)
    console.say(f"  Sending {source} from {holder.name if holder else 'here'} to {names}", "dim")
    if holder:
        return _copy_model(holder, lacking, {name: found["snapshot"] for name, found in seen.items()})
    return _send_model(lacking, source, seen)


def _copy_model(holder: Host, hosts: list[Host], snapshots: dict[str, str]) -> Failures:
    """The bytes pass through this machine only where the nodes cannot reach each other."""
    origin = NodeTarget(holder, snapshots[holder.name])
    source = copier.CopySource(origin.root, origin.remote)
    names = _weights_last(name for name in holder.remote(file_io.tree)(origin.root) if "/" not in name)
    entries = source.describe(names)
    targets, turns = {host: NodeTarget(host, snapshots[host.name]) for host in hosts}, Turns(hosts, snapshots)

    def deliver(target: NodeTarget) -> None:
        copier.copy(source, target, entries).require()

    pass_on([origin], [targets[host] for host in turns.first], names, deliver)
    return turns.run(lambda host: deliver(targets[host]))[1]


def _send_model(hosts: list[Host], source: str, seen: dict[str, Any]) -> Failures:
    try:
        snapshot = hub.model_folder(source)
    except hub.NotDownloaded as error:
        return {host.name: Error(error.laptop_message) for host in hosts}
    except Error as error:
        return {host.name: error for host in hosts}
    on_modelscope = source.startswith(MODELSCOPE)
    revision = split_revision(source)[1]
    version = (revision or on_node.MODELSCOPE_MAIN) if on_modelscope else snapshot.name
    names = _weights_last(file.name for file in snapshot.iterdir() if file.is_file())
    files = {f"snapshots/{version}/{name}": snapshot / name for name in names}
    failures = send(hosts, files, {host.name: seen[host.name]["folder"] for host in hosts}, mode=0o644)[1]
    if not on_modelscope and not revision:
        _name_commit([host for host in hosts if host.name not in failures], seen, None, version)
    return failures


def _weights_last(names: Iterable[str]) -> list[str]:
    """The weights mark a model in a cache as whole."""
    return sorted(names, key=lambda name: name.endswith((".safetensors", ".bin")))


def _name_commit(hosts: list[Host], seen: dict[str, Any], revision: str | None, commit: str) -> None:
    each(hosts, lambda host: host.remote(on_node.name_commit)(seen[host.name]["folder"], revision, commit))


def dataset(hosts: list[Host], source: str, to: str, check: bool) -> tuple[list[str], Failures]:
    """Sends a data set's files as the hub holds them. Returns the nodes that lacked them."""
    origins, failures = each(hosts, lambda host: b"".join(host.remote(file_io.read)(f"{to}/{ORIGIN}")))
    lacking = [host for host in hosts if origins.get(host.name, source.encode()) != source.encode()]
    if lacking and not check:
        folder = _data_folder(source)
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        with tempfile.NamedTemporaryFile(buffering=0) as origin:
            origin.write(source.encode())
            failures |= send(lacking, files | {ORIGIN: Path(origin.name)}, to, mode=0o644)[1]
    return [host.name for host in lacking], failures


def _data_folder(source: str) -> Path:
    if source.startswith(MODELSCOPE):
        return hub.modelscope_data_folder(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, repo_type="dataset"))
    except Exception as error:  # its own, its HTTP library's and the system's share no base
        raise hub.hub_failure(f"the data set {source}", error) from None
