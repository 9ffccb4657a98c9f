"""Refuses the options that `serve` does not pass on to vLLM. No message repeats an option's value."""

import re
from collections.abc import Sequence

from clusterctl.common.runfolder import redact
from clusterctl.errors import BadInput

OURS = "`serve` decides that itself; remove it"
SECRET = "it would put a secret on a command line; log in on the nodes instead"
GPUS = "it would take GPUs that the run has not leased; ask for more with --gpus"
PORT = "it would open a port with no key; remove it"
# Each name also stands for those that continue it, where it ends with a dash.
REFUSED = {
    OURS: "host port uds api-key middleware config grpc grpc-port headless headless- ssl- model "
    "served-model-name distributed-executor-backend",
    SECRET: "hf-token",
    GPUS: "tensor-parallel-size pipeline-parallel-size prefill-context-parallel-size data-parallel- "
    "enable-elastic-ep device-ids nnodes node-rank master-addr master-port",
    PORT: "kv-transfer-config kv-events-config ec-transfer-config ec-events-config weight-transfer-config",
}
# vLLM's other short options all add GPUs or nodes. They may be cut short, or joined to their value.
SHORT = re.compile(r"-(q.*|O.*|h|cc|ac|sc|dc|ep|dcp|asc)")


def check(options: Sequence[str]) -> None:
    name = "an option"
    for word in options:
        found = re.match(r"--[\w-]*|-[A-Za-z]+(?=$|[=.\d])", word)
        if found:
            name = found[0].replace("_", "-")
        reason = _refusal(name) if found else None
        reason = reason or (SECRET if _holds_secret(word) else None)
        if reason:
            raise BadInput(f"{name} is not passed on to vLLM, since {reason}")


def _refusal(name: str) -> str | None:
    """vLLM also takes an option by the start of its name."""
    if not name.startswith("--"):
        return None if SHORT.fullmatch(name) else GPUS
    given = name.removeprefix("--")
    for reason, names in REFUSED.items():
        if any(
            one.startswith(given) or (one.endswith("-") and given.startswith(one)) for one in names.split()
        ):
            return reason
    return None


def _holds_secret(word: str) -> bool:
    """A table of settings is written as JSON, or as --option.key."""
    keys = re.findall(r'"([\w.-]+)"\s*:', word) + re.findall(r"^-[\w-]+\.([\w.-]+)", word)
    has_login = re.search(r"://[^/\s]*@", word)
    return bool(has_login) or any(map(redact.is_secret_name, keys)) or redact.blank(word) != word
