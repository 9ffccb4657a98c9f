"""Builds the job behind `serve`, which runs vLLM's API server for a model on a node."""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl.control.engines import SERVE
from clusterctl.control.jobs import load
from clusterctl.control.plan.live_capacity import live
from clusterctl.control.runs.target import Target
from clusterctl.control.submit import serve_options
from clusterctl.errors import BadInput

KEY = "CLUSTERCTL_API_KEY"
LEAST_KEY = 20  # characters; its hash is in the run folder
LEAST_SECONDS = 10


def key() -> str:
    """Returns the server's API key: the one in CLUSTERCTL_API_KEY, or else a new random one."""
    given = os.environ.get(KEY)
    if given is not None and not re.fullmatch(rf"[!-~]{{{LEAST_KEY},}}", given):
        raise BadInput(
            f"{KEY} must be {LEAST_KEY} or more ASCII characters, with no space; unset it to get a random key"
        )
    return given or f"ck-{secrets.token_hex(24)}"


def job(
    target: Target, model: str, api_key: str, gpus: int | None, gone_after: float, options: Sequence[str]
) -> load.LoadedJob:
    """Builds the job that serves `model`. The job holds only a hash of the API key.

    `gone_after` is the number of seconds without the laptop after which the server stops. `options` are
    passed on to vLLM.
    """
    if not target.uploader:
        raise BadInput("`serve` needs SSH to every node, so it does not work with pre-started nodes")
    if not LEAST_SECONDS <= gone_after <= 7 * 86400:
        raise BadInput(f"--gone-after is {gone_after:g}, but must be {LEAST_SECONDS} s to a week; change it")
    serve_options.check(options)
    document = {
        "engine": "serve",
        "name": "serve",
        "model": {"path": model},
        "served_as": model,
        "gpus": gpus,
        "key_hash": hashlib.sha256(api_key.encode()).hexdigest(),
        "gone_after": float(gone_after),
        "options": list(options),
    }
    loaded = load.make(document, (), Path(), "serve", target.uploader.inputs_dir, engine=SERVE)
    return replace(loaded, settings=[f"model.path={model}"])


def check_runtime(target: Target) -> None:
    """Raises BadInput if the cluster's runtime has no vLLM."""
    installed = live(target).installed
    if installed and installed("vllm") is None:
        raise BadInput(
            "`serve` needs vLLM, which the cluster's runtime lacks; add it to [runtime] in the inventory, "
            "and run `clusterctl up`"
        )
