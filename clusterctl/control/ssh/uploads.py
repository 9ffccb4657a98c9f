"""Sends over SSH what must not or cannot go through Ray: secrets, and files above its upload limit."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from clusterctl.common.config.job import Job
from clusterctl.control.ssh import holding
from clusterctl.control.ssh.fleet import Failures, each, failed
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.transfer import send
from clusterctl.node.files import file_io
from clusterctl.node.runs import ray_packages


@dataclass(frozen=True)
class Uploader:
    hosts: Callable[[], list[Host]]  # logs in to every node
    supply: Callable[[Job], None]  # sends the job's hub models to nodes that cannot get them
    secrets_dir: str  # this and the next are the same path on every node
    inputs_dir: str
    reachable: Callable[[], tuple[dict[str, Host], Failures]] | None = None  # `hosts`, less those that fail

    def send_secrets(self, run_id: str, secrets: dict[str, str]) -> str:
        """Stores the secrets on every node, and returns their path. A resume passes its submission ID."""
        path = f"{self.secrets_dir}/{run_id}.json"
        data = json.dumps({"format": 1, "secrets": secrets}).encode()
        failures = each(self.hosts(), lambda host: host.remote(file_io.write)(path, data, parents=True))[1]
        if failures:
            raise failed(failures, "cannot store the job's secrets:")
        return path

    def delete_run(
        self, cluster: str, run_id: str, folder: str | None, snapshots: str | None = None
    ) -> Failures:
        """Deletes what a run has left on the nodes. Returns the nodes on which that failed."""
        hosts, failures = self.reachable() if self.reachable else ({}, {})
        delete = ray_packages.delete_run
        what = (cluster, run_id, folder, snapshots)
        return failures | each(hosts.values(), lambda host: host.remote(delete)(*what))[1]

    @contextlib.contextmanager
    def sending(self, inputs: Mapping[str, Path | dict[str, Path]]) -> Iterator[None]:
        """Sends inputs to their paths, and keeps `prune` off them until the block has started their run."""
        with holding.for_sending(dict.fromkeys(self.hosts() if inputs else [], self.inputs_dir)) as failures:
            if failures:
                raise failed(failures, f"cannot copy to {self.inputs_dir}:")
            for remote, local in inputs.items():
                self._send_files(local, remote)
            yield

    def _send_files(self, local: Path | dict[str, Path], remote: str) -> None:
        folder = remote.rpartition("/")[0]  # its age, for `prune --days`, counts from its last use
        each(self.hosts(), lambda host: host.remote(file_io.touch)(folder))
        failures = send(self.hosts(), local, remote, remember=True)[1]
        if failures:
            raise failed(failures, f"cannot copy to {remote}:")
