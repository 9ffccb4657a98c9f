"""A job's secrets. Ray shows a job's variables to every client, so secrets are kept in private files."""

import os
from pathlib import Path

from clusterctl.node.files import read_json

FILE = "CLUSTERCTL_SECRETS"  # the variable that holds the file's path


def load() -> None:
    """Put the secrets in this process's environment. Ray calls it in each worker of the job."""
    if path := os.environ.get(FILE):
        os.environ.update(read_json(Path(path).expanduser()).get("secrets", {}))


def hide(text: bytes, names: list[str]) -> bytes:
    for name in names:
        for line in os.environ.get(name, "").splitlines():
            if len(line) >= 4:  # to blank anything shorter would garble the log, and hide nothing
                text = text.replace(os.fsencode(line), f"[{name}]".encode())
    return text
