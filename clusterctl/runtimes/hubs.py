"""Puts models and data sets on nodes. A node downloads a model if it can; else this machine sends it."""

import base64
import tempfile
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config.inventory import Inventory
from clusterctl.config.job import Job
from clusterctl.config.sources import MODELSCOPE, local_path
from clusterctl.data import hub
from clusterctl.errors import BadInput, Error
from clusterctl.node import files as node_files
from clusterctl.node.hubs import TOKENS, look
from clusterctl.node.records import RuntimeSpec
from clusterctl.remote import commands, job_package
from clusterctl.remote.fleet import Failures, Fleet, each, failed
from clusterctl.remote.host import Host
from clusterctl.remote.transfer import Turns, send
from clusterctl.runtimes import environment

DOWNLOAD_SECONDS = 12 * 3600
ORIGIN = ".clusterctl-origin"  # in a data set's folder; it arrives last
_HUB_CODE = ("__init__.py", "errors.py", "sources.py", "hub.py")
# The node downloads with data/hub.py, as a job does, so that it gets exactly the files that a job needs.
_DOWNLOAD = """
import base64, sys, tempfile
with tempfile.NamedTemporaryFile() as code:
    code.write(base64.b64decode(sys.argv[1]))
    code.flush()
    sys.path.insert(0, code.name)
    from clusterctl.data.hub import model_folder
    model_folder(sys.argv[2])
"""


def supply(inventory: Inventory, fleet: Fleet, job: Job) -> None:
    """Before a job starts, sends its models to the nodes that lack them and cannot get them from the hub."""
    token_comes = any(name in TOKENS for name in [*job.secrets, *job.env])
    for table, key in [("model", "path"), ("reward", "model")]:
        source = getattr(getattr(job, table, None), key, None)
        if not source or local_path(source):
            continue
        hosts = list(fleet.open_nodes(inventory, inventory.managed)[0].values())
        runtimes = _runtimes(inventory, hosts)
        seen, _ = _look(
            inventory, hosts, runtimes, source, True, token_comes
        )  # a node that is down runs no job
        cut_off = {name for name, found in seen.items() if not found["whole"] and not found["online"]}
        if failures := _send_model([host for host in hosts if host.name in cut_off], source, seen):
            title = f"the job is likely to fail, since {source} could not be sent:"
            console.warn(str(failed(failures, title)))


def model(inventory: Inventory, hosts: list[Host], source: str, check: bool) -> tuple[list[str], Failures]:
    """Puts a model in each node's cache. Returns the nodes that lacked it."""
    runtimes = _runtimes(inventory, hosts)
    seen, failures = _look(inventory, hosts, runtimes, source, probe=not check)
    lacking = [host for host in hosts if host.name in seen and not seen[host.name]["whole"]]
    if lacking and not check:
        able = [host for host in lacking if seen[host.name]["online"] and host.name in runtimes]
        turns = Turns(able, {name: found["folder"] for name, found in seen.items()})
        fetched, _ = turns.run(lambda host: _download(host, source, runtimes[host.name]))
        failures |= _send_model([host for host in lacking if host.name not in fetched], source, seen)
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
    token_comes: bool = False,
) -> tuple[dict[str, Any], Failures]:
    repo, modelscope = source.removeprefix(MODELSCOPE), source.startswith(MODELSCOPE)

    def ask(host: Host) -> dict[str, Any]:
        env = environment.variables(inventory, host.name)
        return host.remote(look)(repo, modelscope, env, probe, runtimes.get(host.name), token_comes)

    return each(hosts, ask)


def _download(host: Host, source: str, runtime: RuntimeSpec) -> None:
    files = {name: file for name, file in job_package.our_code().items() if file.name in _HUB_CODE}
    command = ["python", "-c", _DOWNLOAD, base64.b64encode(job_package.archive(files)).decode(), source]
    done = commands.run(host, command, env={}, seconds=DOWNLOAD_SECONDS, inside=runtime)
    if done.status:  # this machine may have the login or the client that the node lacks
        console.say(f"  {host.name} could not download it: {done.tail(1)}", "dim")
        raise Error(done.tail(1))


def _send_model(hosts: list[Host], source: str, seen: dict[str, Any]) -> Failures:
    if not hosts:
        return {}
    console.say(f"  Sending {source} from here to {', '.join(host.name for host in hosts)}", "dim")
    try:
        snapshot = hub.model_folder(source)
    except Error as error:
        return {host.name: type(error)(str(error).replace("this node's", "this machine's")) for host in hosts}
    revision = "master" if source.startswith(MODELSCOPE) else snapshot.name
    found = [file for file in snapshot.iterdir() if file.is_file()]
    found.sort(key=lambda file: file.suffix in (".safetensors", ".bin"))  # weights last: they mark it whole
    files = {f"snapshots/{revision}/{file.name}": file for file in found}
    if not source.startswith(MODELSCOPE):
        files["refs/main"] = snapshot.parents[1] / "refs/main"
    return send(hosts, files, {host.name: seen[host.name]["folder"] for host in hosts}, mode=0o644)[1]


def dataset(hosts: list[Host], source: str, to: str, check: bool) -> tuple[list[str], Failures]:
    """Sends a data set's files as the hub holds them. Returns the nodes that lacked them."""
    origins, failures = each(hosts, lambda host: b"".join(host.remote(node_files.read)(f"{to}/{ORIGIN}")))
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
