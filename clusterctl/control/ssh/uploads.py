"""Sends a job's secrets, and files above Ray's upload limit, to the nodes over SSH instead of through Ray."""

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
    """Stores a job's secrets and large input files on every node over SSH, and deletes a run's leftovers."""

    hosts: Callable[[], list[Host]]  # logs in to every node
    supply: Callable[[Job], None]  # sends the job's hub models to nodes that cannot get them
    secrets_dir: str  # this and the next are the same path on every node
    inputs_dir: str
    reachable: Callable[[], tuple[dict[str, Host], Failures]] | None = None  # tolerates failed logins

    def send_secrets(self, run_id: str, secrets: dict[str, str]) -> str:
        """Stores a job's secrets in a file on every node, and returns the file's path.

        For a resumed run, `run_id` is the ID of the new submission.
        """
        path = f"{self.secrets_dir}/{run_id}.json"
        data = json.dumps({"format": 1, "secrets": secrets}).encode()
        _, failures = each(self.hosts(), lambda host: host.remote(file_io.write)(path, data, parents=True))
        if failures:
            raise failed(failures, "cannot store the job's secrets:")
        return path

    def delete_run(
        self, cluster: str, run_id: str, folder: str | None, snapshots: str | None = None
    ) -> Failures:
        """Deletes the files that a run has left on the nodes, and returns the failures by node."""
        if not self.reachable:
            return {}

        def delete(host: Host) -> None:
            host.remote(ray_packages.delete_run)(cluster, run_id, folder, snapshots)

        hosts, login_failures = self.reachable()
        _, failures = each(hosts.values(), delete)
        return login_failures | failures

    @contextlib.contextmanager
    def sending(self, inputs: Mapping[str, Path | dict[str, Path]]) -> Iterator[None]:
        """Sends a job's input files to every node, and protects them from `prune` until the block ends.

        The caller starts the run inside the block. `inputs` maps each path on the nodes to its local files.
        """
        hosts = self.hosts() if inputs else []
        with holding.for_sending(dict.fromkeys(hosts, self.inputs_dir)) as failures:
            if failures:
                raise failed(failures, f"cannot copy to {self.inputs_dir}:")
            for remote, local in inputs.items():
                self._send_files(local, remote)
            yield

    def _send_files(self, local: Path | dict[str, Path], remote: str) -> None:
        """Copies one input of a job to the path `remote` on every node."""
        # The folder is touched so that its age, for `prune --days`, counts from its last use.
        folder = remote.rpartition("/")[0]
        each(self.hosts(), lambda host: host.remote(file_io.touch)(folder))
        _, failures = send(self.hosts(), local, remote, remember=True)
        if failures:
            raise failed(failures, f"cannot copy to {remote}:")
