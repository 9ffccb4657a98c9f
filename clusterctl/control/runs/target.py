"""The connections through which a command reaches a cluster's jobs and run folders."""

from dataclasses import dataclass

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.runs.histories import Histories
from clusterctl.control.runs.store import Store
from clusterctl.control.ssh.uploads import Uploader
from clusterctl.errors import Error
from clusterctl.node.runs import run_models


@dataclass(frozen=True)
class Target:
    """The cluster that jobs are submitted to.

    While the cluster is down, `api` is None, but the run folders can still be read through `store`.
    """

    store: Store
    api: RayApi | None
    cluster: str | None = None  # the cluster's name; or its address, if somebody else started the head
    uploader: Uploader | None = None  # set only if there is SSH to every node
    inventory: Inventory | None = None  # for what the plan needs and Ray does not know, such as GPU memory
    histories: Histories | None = None  # set only if a run may have been continued on another head

    @property
    def live_api(self) -> RayApi:
        """The client of Ray's API. Raises an error if the cluster is down."""
        if self.api is None:
            raise Error("the cluster is not up; start it with `clusterctl up`")
        return self.api

    @property
    def snapshots_dir(self) -> str:
        """The folder for the models that jobs take from other runs. It has the same path on every node."""
        parent = self.uploader.inputs_dir if self.uploader else self.store.root
        return f"{parent}/{run_models.SNAPSHOTS}"
