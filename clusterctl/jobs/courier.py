"""Carries over SSH what must not or cannot go through Ray: secrets, and files above its upload limit."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from clusterctl.config.job import Job
from clusterctl.remote.fleet import each, failed
from clusterctl.remote.host import Host
from clusterctl.remote.transfer import send


@dataclass(frozen=True)
class Courier:
    hosts: Callable[[], list[Host]]  # logs in to every node
    supply: Callable[[Job], None]  # sends the job's hub models to nodes that cannot get them
    secrets_dir: str  # this and the next are the same path on every node
    inputs_dir: str

    def send_secrets(self, run_id: str, secrets: dict[str, str]) -> str:
        """Returns the path of the file."""
        path = f"{self.secrets_dir}/{run_id}.json"
        data = json.dumps({"format": 1, "secrets": secrets}).encode()
        if failures := each(
            self.hosts(), lambda host: host.call("files.write", data, path=path, parents=True)
        )[1]:
            raise failed(failures, "cannot store the job's secrets:")
        return path

    def send_files(self, local: Path | dict[str, Path], remote: str) -> None:
        if failures := send(self.hosts(), local, remote)[1]:
            raise failed(failures, f"cannot copy to {remote}:")
