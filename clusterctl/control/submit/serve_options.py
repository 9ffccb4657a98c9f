"""Refuses the options that `serve` does not pass on to vLLM. No message repeats an option's value."""

import re
from collections.abc import Sequence

from clusterctl.common.runfolder import redact
from clusterctl.errors import BadInput

OURS = "`serve` decides that itself; remove it"
SECRET = "it would put a secret on a command line; log in on the nodes instead"
GPUS = "it would take GPUs that the run has not leased; ask for more with --gpus"
PORT = "it would open a port with no key; remove it"
# The refused options, by reason. A name that ends with a dash stands for every option that starts with it.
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
    """Raises BadInput for the first vLLM option that `serve` must not pass on, or that holds a secret."""
    name = "an option"
    for word in options:
        found = re.match(r"--[\w-]*|-[A-Za-z]+(?=$|[=.\d])", word)
        if found:
            name = found[0].replace("_", "-")
        reason = _refusal(name) if found else None
        if not reason and _holds_secret(word):
            reason = SECRET
        if reason:
            raise BadInput(f"{name} is not passed on to vLLM, since {reason}")


def _refusal(name: str) -> str | None:
    """Returns why a vLLM option is refused, or None. Abbreviations count too, since vLLM accepts them."""
    if not name.startswith("--"):
        return None if SHORT.fullmatch(name) else GPUS
    given = name.removeprefix("--")
    for reason, names in REFUSED.items():
        for refused in names.split():
            is_in_family = refused.endswith("-") and given.startswith(refused)
            if refused.startswith(given) or is_in_family:
                return reason
    return None


def _holds_secret(word: str) -> bool:
    """Whether a command-line word holds a secret: a login in a URL, a token, or a key with a secret's name.

    Such a key may be written in JSON, or as --option.key.
    """
    keys = re.findall(r'"([\w.-]+)"\s*:', word) + re.findall(r"^-[\w-]+\.([\w.-]+)", word)
    has_login = re.search(r"://[^/\s]*@", word)
    return bool(has_login) or any(map(redact.is_secret_name, keys)) or redact.blank(word) != word
