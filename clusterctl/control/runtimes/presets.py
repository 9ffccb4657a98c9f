"""Defines the Python packages that each `[runtime] preset` installs.

It also hashes an inventory's requirements, which shows whether an installed runtime is out of date.
"""

import hashlib
import json
from dataclasses import dataclass, field
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.runtimes.cuda import OLDEST_DRIVERS
from clusterctl.errors import BadInput
from clusterctl.node.files.inbox import sha256

VLLM_DRIVER = OLDEST_DRIVERS[13]  # the published wheels of vLLM are built for CUDA 13
_HELPERS = ["math-verify>=0.8", "modelscope-hub>=0.5", "setuptools"]  # for our rewards and hubs

# The first untested release of each package, below which new locks stay. These caps are not hashed by
# `requirements`, so a change here affects only new locks and never outdates an installed environment.
CAPS = {
    "ray": "2.62",
    "torch": "2.14",
    "deepspeed": "0.21",
    "transformers": "5.28",
    "peft": "0.23",
    "accelerate": "1.17",
    "datasets": "5.3",
    "math-verify": "0.10",
    "bitsandbytes": "0.52",
    "liger-kernel": "0.9",
    "flash-linear-attention": "0.7",
    "huggingface-hub": "2.9",
    "modelscope-hub": "0.6",
}


@dataclass(frozen=True)
class Preset:
    """The Python versions and the packages of one `[runtime] preset`."""

    pythons: str  # a version specifier
    everywhere: list[str]  # requirements for every cluster
    with_nvidia: list[str]  # further requirements for NVIDIA GPUs, which bring in vLLM
    needs_vllm: bool = False
    kernels: list[str] = field(default_factory=list)  # for NVIDIA GPUs, with vLLM or without


def preset(name: str) -> Preset:
    """Returns the runtime preset with this name. Any other name gives a preset with Ray alone."""
    match name:
        case "builtin":
            train = _extra("train")
            vllm = [line for line in _extra("vllm") if line not in train]
            return Preset(">=3.11,<3.14", train, vllm, kernels=_extra("kernels"))
        case "openrlhf":
            everywhere = ["openrlhf==0.11.2", "ninja", *_HELPERS]
            return Preset(">=3.11,<3.13", everywhere, ["openrlhf[vllm]"], needs_vllm=True)
        case "verl":
            everywhere = ["verl[verl-core]==0.9.1", "orjson", *_HELPERS]
            return Preset(">=3.11,<3.13", everywhere, ["verl[vllm,fsdp]"], needs_vllm=True)
        case _:
            return Preset(">=3.11,<3.14", ["ray[default]>=2.55"], [])


def caps(packages: list[str], with_vllm: bool) -> list[str]:
    """Returns constraints such as "ray<2.62", which keep untested releases out of a runtime.

    A package that the user lists in `packages` gets no constraint. Neither does torch if vLLM is installed,
    because vLLM pins its own torch, which may be newer.
    """
    uncapped = {"torch"} if with_vllm else set()
    for line in packages:
        name = Path(line).name.split("-")[0] if is_file(line) else Requirement(line).name
        uncapped.add(canonicalize_name(name))
    return [f"{name}<{version}" for name, version in CAPS.items() if name not in uncapped]


def _extra(name: str) -> list[str]:
    """Returns the requirements of one of clusterctl's own extras, such as "train".

    They are read from the package's metadata, so that pyproject.toml is the only place that lists them.
    """
    found = []
    for requirement in map(Requirement, requires("clusterctl") or []):
        marker = requirement.marker
        requirement.marker = None
        if marker and marker.evaluate({"extra": name}) and requirement.name != "clusterctl":
            found.append(str(requirement))
    return sorted(found)


def requirements(inventory: Inventory) -> str:
    """Returns a hash of the inventory's [runtime]: the preset, the packages and any local wheel's content."""
    chosen = preset(inventory.runtime.preset or "builtin")
    files = {line: inventory.local_file(line) for line in inventory.runtime.packages if is_file(line)}
    packages = [sha256(files[line]) if line in files else line for line in _checked(inventory)]
    return digest([chosen.pythons, chosen.everywhere, chosen.with_nvidia + chosen.kernels, sorted(packages)])


def is_file(line: str) -> bool:
    """True if an entry of runtime.packages is the path of a local wheel or source archive."""
    return line.endswith((".whl", ".tar.gz", ".zip")) and "://" not in line


def _checked(inventory: Inventory) -> list[str]:
    """Returns runtime.packages, after checking that each entry is a valid requirement or an existing file."""
    for line in inventory.runtime.packages:
        place = f'{inventory.path}: runtime.packages has "{line}"'
        if is_file(line):
            if not inventory.local_file(line).is_file():
                raise BadInput(f"{place}, but there is no {inventory.local_file(line)}; check the path")
            continue

        try:
            Requirement(line)
        except InvalidRequirement:
            raise BadInput(f'{place}; write a requirement like "wandb>=0.20", or a wheel\'s path') from None
    return inventory.runtime.packages


def digest(value: object) -> str:
    """Returns a 12-digit hexadecimal hash of a value that can be written as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
