"""Implements `doctor --bundle`: a zip of findings, versions and logs for a bug report, with
secrets removed.
"""

import dataclasses
import json
import platform
import re
import zipfile
from pathlib import Path
from typing import Any

from clusterctl import __version__
from clusterctl.control.cluster.doctor import Report
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.errors import BadInput
from clusterctl.node import service

LOG_LINES = 300
HIDDEN = "[hidden]"
_PRIVATE_KEYS = ("env", "activate", "packages")  # free text, where people put tokens and passwords
_PATTERNS = [
    r"(?<=://)[^/\s@]+(?=@)",  # a login in a URL
    r"(?<=env_vars).*",  # Ray logs a job's variables
    r"(?i)(?:(?<=token=)|(?<=secret=)|(?<=password=)|(?<=key=)|(?<=bearer ))[^\s\"]+",
    r"\bhf_\w{8,}",
]


def write(path: Path, nodes: Nodes, report: Report) -> None:
    """Writes the bug report's zip file, with the doctor's findings, the inventory and each
    node's facts and logs.
    """
    secrets: set[str] = set()
    inventory = nodes.inventory.model_dump(mode="json", exclude_unset=True)
    control = {"clusterctl": __version__, "python": platform.python_version(), "os": platform.platform()}
    documents = {
        "findings.json": dataclasses.asdict(report),
        "inventory.json": _without_private(inventory, secrets),
        "nodes.json": _without_private(nodes.facts, set()),
        "control.json": control,
    }
    texts = {name: json.dumps(document, indent=2) for name, document in documents.items()}

    logs = nodes.each(lambda host: host.remote(service.logs)(nodes.cluster, host.name, LOG_LINES))
    for node, found in logs.items():
        texts |= {f"logs/{node}/{Path(file).name}": text for file, text in found.items()}

    tokens = nodes.each(lambda host: host.remote(service.access)(nodes.cluster)["token"])
    secrets |= set(filter(None, tokens.values()))

    try:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in texts.items():
                archive.writestr(name, _scrub(text, secrets))
    except OSError as error:
        raise BadInput(f"--bundle {path}: {error.strerror}; choose another place") from None


def _without_private(value: Any, found: set[str], private: bool = False) -> Any:
    """Returns a copy of a JSON value in which the text under keys that may hold secrets is hidden.

    The hidden texts are added to `found`.
    """
    if isinstance(value, dict):
        cleaned = {}
        for key, item in value.items():
            cleaned[key] = _without_private(item, found, private or key in _PRIVATE_KEYS)
        return cleaned
    if isinstance(value, list):
        return [_without_private(item, found, private) for item in value]
    if private and isinstance(value, str):
        found.add(value)
        return HIDDEN
    return value


def _scrub(text: str, secrets: set[str]) -> str:
    """Replaces the known secrets in a text, and anything that looks like a credential, with "[hidden]"."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 6:  # hiding a short value such as "1" everywhere would garble the logs
            json_escaped = json.dumps(secret)[1:-1]
            text = text.replace(secret, HIDDEN).replace(json_escaped, HIDDEN)
    for pattern in _PATTERNS:
        text = re.sub(pattern, HIDDEN, text)
    return text
