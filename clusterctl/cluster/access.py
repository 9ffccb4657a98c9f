"""From an inventory to what the job module needs: an address, a token and the run folders."""

from typing import Any

from clusterctl.config.inventory import Inventory
from clusterctl.config.job import Job
from clusterctl.config.load import read_text
from clusterctl.errors import BadInput
from clusterctl.jobs.api import RayApi
from clusterctl.jobs.courier import Courier
from clusterctl.jobs.runs import Target
from clusterctl.jobs.store import RayStore, SshStore
from clusterctl.node import paths
from clusterctl.remote.fleet import Fleet, failed
from clusterctl.remote.host import Host
from clusterctl.remote.http import Address


def reach(inventory: Inventory, fleet: Fleet) -> Target:
    if inventory.cluster.address:
        outside = outside_api(inventory, fleet)
        return Target(
            RayStore(outside, inventory.runs_dir), outside, inventory.cluster.address, None, inventory
        )
    name = inventory.cluster.name
    head = fleet.one(inventory.head, inventory.login(inventory.head))
    service = head.call("service.access", cluster=name)
    answers = service["phase"] in ("healthy", "unsupervised")
    api = head_api(head, service) if answers else None
    return Target(SshStore(head, inventory.runs_dir), api, name, courier(inventory, fleet), inventory)


def courier(inventory: Inventory, fleet: Fleet) -> Courier | None:
    """None unless clusterctl may log in to every node."""

    def hosts() -> list[Host]:
        found, failures = fleet.open({name: inventory.login(name) for name in inventory.nodes})
        if failures:
            raise failed(failures, "the job's secrets or large files must reach every node:")
        return list(found.values())

    def supply(job: Job) -> None:
        from clusterctl.playbook import hubs  # slow to import, and only `submit` needs it

        hubs.supply(inventory, fleet, job)

    if inventory.cluster.address or len(inventory.managed) < len(inventory.nodes):
        return None
    folders = {inventory.data_dir(name) for name in inventory.nodes}
    home = f"{paths.HOME}/{inventory.cluster.name}"
    common = inventory.cluster.storage or (folders.pop() if len(folders) == 1 else home)
    return Courier(hosts, supply, f"{home}/secrets", f"{common.rstrip('/')}/inputs")


def head_api(head: Host, service: dict[str, Any]) -> RayApi:
    return RayApi(Address(f"http://127.0.0.1:{service['spec']['dashboard_port']}", head), service["token"])


def outside_api(inventory: Inventory, fleet: Fleet) -> RayApi:
    """The API of a head that somebody else started."""
    cluster = inventory.cluster
    assert cluster.address
    via = fleet.one(f"via {cluster.via}", inventory.login_at(cluster.via)) if cluster.via else None
    api = RayApi(Address(cluster.address, via))
    if api.wants_token():
        api.token = _token(inventory)
    return api


def _token(inventory: Inventory) -> str:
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
