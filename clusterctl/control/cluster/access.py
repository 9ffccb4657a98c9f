"""Finds what the job commands need to reach an inventory's cluster: Ray's address and token, and the runs."""

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import read_text
from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.runs.histories import Histories
from clusterctl.control.runs.latest_store import LatestStore
from clusterctl.control.runs.store import RayStore, SshStore
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import Failures, Fleet, failed
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.http import Address
from clusterctl.control.ssh.uploads import Uploader
from clusterctl.errors import BadInput
from clusterctl.node import paths
from clusterctl.node.records import ServiceState
from clusterctl.node.runs import accounts
from clusterctl.node.service import access


def reach(inventory: Inventory, fleet: Fleet) -> Target:
    """Connects to the cluster's head, and returns the target through which runs are submitted and read.

    The target has no Ray API while the cluster is down.
    """
    if inventory.cluster.address:
        return target_of(inventory, outside_api(inventory, fleet))

    name = inventory.cluster.name
    head = fleet.one(inventory.head, inventory.login(inventory.head))
    service = head.remote(access)(name)
    is_live_head = service["phase"] in ("healthy", "unsupervised") and service["spec"]["head"]
    api = head_api(head, service) if is_live_head else None

    histories = Histories.of(inventory, fleet)
    runs = inventory.runs_dir
    store = LatestStore(head, runs, histories) if histories else SshStore(head, runs, shared=True)
    return Target(store, api, name, uploader(inventory, fleet), inventory, histories)


def target_of(inventory: Inventory, api: RayApi) -> Target:
    """Returns the target for the Ray head behind `api`. The target cannot upload files over SSH."""
    runs_dir = inventory.runs_dir
    shared = bool(inventory.cluster.storage)
    if inventory.cluster.address or not api.address.via:
        return Target(RayStore(api, runs_dir, shared), api, inventory.cluster.address, None, inventory)

    store = SshStore(api.address.via, runs_dir, shared)
    return Target(store, api, inventory.cluster.name, None, inventory)


def uploader(inventory: Inventory, fleet: Fleet) -> Uploader | None:
    """Returns the uploader that sends a job's secrets and large files to the nodes over SSH.

    Returns None unless clusterctl may log in to every node.
    """

    def reachable() -> tuple[dict[str, Host], Failures]:
        return fleet.open_nodes(inventory, inventory.nodes)

    def hosts() -> list[Host]:
        found, failures = reachable()
        if failures:
            raise failed(failures, "the job's secrets or large files must reach every node:")
        return list(found.values())

    def supply(job: Job) -> None:
        from clusterctl.control.runtimes import hubs  # slow to import, and only `submit` needs it

        hubs.send_missing_models(inventory, fleet, job)

    if inventory.cluster.address or len(inventory.managed) < len(inventory.nodes):
        return None

    folders = {inventory.data_dir(name) for name in inventory.nodes}
    home = f"{paths.HOME}/{inventory.cluster.name}"
    common = folders.pop() if len(folders) == 1 else home
    storage = inventory.cluster.storage
    if storage:
        # Any node can name the folder, so `du` works while the head is down.
        opened, _ = fleet.open_nodes(inventory, [inventory.head])
        if not opened:
            opened, _ = reachable()
        candidates = list(opened.values()) or hosts()  # `hosts` raises the failures of the logins
        common = candidates[0].remote(accounts.own_folder)(storage)

    return Uploader(hosts, supply, f"{home}/secrets", f"{common.rstrip('/')}/inputs", reachable)


def head_api(head: Host, service: ServiceState) -> RayApi:
    """Returns the Ray API of a head that clusterctl started, reached through the head's SSH session."""
    return RayApi(Address(f"http://127.0.0.1:{service['spec']['dashboard_port']}", head), service["token"])


def outside_api(inventory: Inventory, fleet: Fleet) -> RayApi:
    """Returns the Ray API of a head that clusterctl did not start, at the inventory's cluster.address."""
    cluster = inventory.cluster
    assert cluster.address
    via = fleet.one(f"via {cluster.via}", inventory.login_at(cluster.via)) if cluster.via else None
    api = RayApi(Address(cluster.address, via))
    if api.wants_token():
        api.token = _token(inventory)
    return api


def _token(inventory: Inventory) -> str:
    """Reads Ray's authentication token from the file that cluster.token_file names."""
    if not inventory.cluster.token_file:
        raise BadInput(
            f"{inventory.path}: Ray at {inventory.cluster.address} wants a token; copy the head's "
            "~/.ray/auth_token to a private file here, and name that as cluster.token_file"
        )
    path = inventory.local_file(inventory.cluster.token_file)
    token = read_text(path).strip()
    if not token or not token.isascii() or not token.isprintable():
        raise BadInput(f"{path}: cluster.token_file must hold the token alone, on one line")
    return token
