"""Loads a job's secrets from a private file. They are not job variables, which Ray shows to every client."""

import os
from pathlib import Path

from clusterctl.node.files.file_io import read_json

FILE = "CLUSTERCTL_SECRETS"  # the variable that holds the file's path


def load() -> None:
    """Puts the job's secrets in this process's environment. Ray calls this in each worker of the job."""
    path = os.environ.get(FILE)
    if path:
        os.environ.update(read_json(Path(path).expanduser()).get("secrets", {}))
