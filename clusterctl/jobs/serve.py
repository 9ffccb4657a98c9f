"""Makes the job of `serve`."""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl.engines import SERVE
from clusterctl.errors import BadInput
from clusterctl.jobs import load
from clusterctl.jobs.planning.live_capacity import live
from clusterctl.runs.runs import Target

KEY = "CLUSTERCTL_API_KEY"
LEAST_KEY = 20  # characters; its hash is in the run folder
LEAST_SECONDS = 10
# vLLM's options that `serve` sets, or that would open a port or put a key on a command line.
OURS = ["host", "port", "uds", "api-key", "middleware", "config", "grpc", "grpc-port", "headless"]
OURS += ["model", "served-model-name", "tensor-parallel-size", "distributed-executor-backend"]


def key() -> str:
    """The user's own, or else a new one."""
    given = os.environ.get(KEY)
    if given is not None and not re.fullmatch(rf"[!-~]{{{LEAST_KEY},}}", given):
        raise BadInput(
            f"{KEY} must be {LEAST_KEY} or more ASCII characters, with no space; unset it to get a random key"
        )
    return given or f"ck-{secrets.token_hex(24)}"


def job(
    target: Target, model: str, api_key: str, gpus: int | None, gone_after: float, options: Sequence[str]
) -> load.LoadedJob:
    if not target.courier:
        raise BadInput("`serve` reaches its node over SSH, so it needs a cluster that `up` has started whole")
    if not LEAST_SECONDS <= gone_after <= 7 * 86400:
        raise BadInput(f"--gone-after is {gone_after:g}, but must be {LEAST_SECONDS} s to a week; change it")
    check_options(options)
    document = {
        "engine": "serve",
        "name": "serve",
        "model": {"path": model},
        "served_as": model,
        "gpus": gpus,
    }
    more = {"key_hash": hashlib.sha256(api_key.encode()).hexdigest(), "gone_after": float(gone_after)}
    keys = document | more | {"options": [*options]}
    loaded = load.make(keys, (), Path(), "serve", target.courier.inputs_dir, engine=SERVE)
    return replace(loaded, settings=[f"model.path={model}"])


def check_options(options: Sequence[str]) -> None:
    """vLLM also takes an option by the start of its name, and with _ for -."""
    for option in options:
        name = option.partition("=")[0].replace("_", "-")
        if name == "-tp" or (name.startswith("--") and any(own.startswith(name[2:]) for own in OURS)):
            raise BadInput(f"{name} is not passed on to vLLM, since `serve` decides that itself; remove it")


def check_runtime(target: Target) -> None:
    installed = live(target).installed
    if installed and installed("vllm") is None:
        raise BadInput(
            "`serve` needs vLLM, which the cluster's runtime lacks; add it to [runtime] in the inventory, "
            "and run `clusterctl up`"
        )
