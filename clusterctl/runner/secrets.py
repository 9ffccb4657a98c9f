"""A job's secrets. Ray shows a job's variables to every client, so secrets are kept in private files."""

import os
from pathlib import Path

from clusterctl.node.files.file_io import read_json

FILE = "CLUSTERCTL_SECRETS"  # the variable that holds the file's path


def load() -> None:
    """Put the secrets in this process's environment. Ray calls it in each worker of the job."""
    path = os.environ.get(FILE)
    if path:
        os.environ.update(read_json(Path(path).expanduser()).get("secrets", {}))
