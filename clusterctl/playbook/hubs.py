"""Puts models and data sets on nodes. A node downloads a model if it can; else this machine sends it."""

import base64
import tempfile
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config.inventory import Inventory
from clusterctl.config.job import Job
from clusterctl.config.sources import MODELSCOPE, local_path
from clusterctl.errors import Error
from clusterctl.jobs import pack
from clusterctl.playbook import commands, environment
from clusterctl.remote.fleet import Failures, Fleet, each, failed
from clusterctl.remote.host import Host
from clusterctl.remote.transfer import Turns, send
from clusterctl.trainer import hub

DOWNLOAD_SECONDS = 12 * 3600
ORIGIN = ".clusterctl-origin"  # in a data set's folder; it arrives last
_HUB_CODE = ("__init__.py", "errors.py", "sources.py", "hub.py")
# The trainer's own code fetches the model, so it takes the very files that a job will look for.
_DOWNLOAD = """
import base64, sys, tempfile
with tempfile.NamedTemporaryFile() as code:
    code.write(base64.b64decode(sys.argv[1]))
    code.flush()
    sys.path.insert(0, code.name)
    from clusterctl.trainer.hub import model_folder
    model_folder(sys.argv[2])
"""


def supply(inventory: Inventory, fleet: Fleet, job: Job) -> None:
    """Before a job starts, send its models to the nodes that lack them and cannot reach the hub."""
    named = [
        getattr(getattr(job, table, None), key, None)
        for table, key in [("model", "path"), ("reward", "model")]
    ]
    for source in [source for source in named if source and not local_path(source)]:
        hosts = list(fleet.open({name: inventory.login(name) for name in inventory.managed})[0].values())
        seen, _ = _look(inventory, hosts, source, probe=True)  # a node that is away is no part of the job
        cut_off = {name for name, found in seen.items() if not found["whole"] and not found["online"]}
        if failures := _send_model([host for host in hosts if host.name in cut_off], source, seen):
            console.warn(
                str(failed(failures, f"the job is likely to fail, since {source} could not be sent:"))
            )


def model(inventory: Inventory, hosts: list[Host], source: str, check: bool) -> tuple[list[str], Failures]:
    """Returns the nodes that lacked it."""
    seen, failures = _look(inventory, hosts, source, probe=not check)
    needy = [host for host in hosts if host.name in seen and not seen[host.name]["whole"]]
    if needy and not check:
        runtimes = environment.locate(inventory, needy).runtimes
        able = [host for host in needy if seen[host.name]["online"] and host.name in runtimes]
        turns = Turns(able, {name: found["folder"] for name, found in seen.items()})
        fetched, _ = turns.run(lambda host: _download(host, source, runtimes[host.name]))
        failures |= _send_model([host for host in needy if host.name not in fetched], source, seen)
    return [host.name for host in needy], failures


def _look(
    inventory: Inventory, hosts: list[Host], source: str, probe: bool
) -> tuple[dict[str, Any], Failures]:
    asked = {"repo": source.removeprefix(MODELSCOPE), "modelscope": source.startswith(MODELSCOPE)}

    def look(host: Host) -> Any:
        env = environment.variables(inventory, host.name)
        return host.call("hubs.look", env=env, probe=probe, **asked)  # type: ignore[arg-type]

    return each(hosts, look)


def _download(host: Host, source: str, runtime: environment.Runtime) -> None:
    code = pack.archive({name: file for name, file in pack.our_code().items() if file.name in _HUB_CODE})
    command = ["python", "-c", _DOWNLOAD, base64.b64encode(code).decode(), source]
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
    found = sorted((file for file in snapshot.iterdir() if file.is_file()), key=_is_weights)
    files = {f"snapshots/{revision}/{file.name}": file for file in found}
    if not source.startswith(MODELSCOPE):
        files["refs/main"] = snapshot.parents[1] / "refs/main"
    return send(hosts, files, {host.name: seen[host.name]["folder"] for host in hosts}, mode=0o644)[1]


def _is_weights(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin")


def dataset(hosts: list[Host], source: str, to: str, check: bool) -> tuple[list[str], Failures]:
    """The files of a data set as the hub holds them. Returns the nodes that lacked them."""
    origins, failures = each(hosts, lambda host: b"".join(host.stream("files.read", path=f"{to}/{ORIGIN}")))
    needy = [host for host in hosts if origins.get(host.name, source.encode()) != source.encode()]
    if needy and not check:
        folder = _data_folder(source)
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        with tempfile.NamedTemporaryFile(buffering=0) as origin:
            origin.write(source.encode())
            failures |= send(needy, files | {ORIGIN: Path(origin.name)}, to, mode=0o644)[1]
    return [host.name for host in needy], failures


def _data_folder(source: str) -> Path:
    if source.startswith(MODELSCOPE):
        return hub.modelscope_data_folder(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, repo_type="dataset"))
    except Exception as error:  # its own, its HTTP library's and the system's share no base
        raise hub.hub_failure(f"the data set {source}", error) from None
