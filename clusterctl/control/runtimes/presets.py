"""The requirements of each `[runtime] preset`, and a digest of those that an inventory asks for."""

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
# The first release of each that is untested. These are constraints, and no part of `requirements`,
# so a change here affects new locks only and never outdates an environment.
CAPS = {"ray": "2.62", "torch": "2.14", "deepspeed": "0.21", "transformers": "5.28", "peft": "0.23"}
CAPS |= {"accelerate": "1.17", "datasets": "5.3", "math-verify": "0.10", "bitsandbytes": "0.52"}
CAPS |= {"liger-kernel": "0.9", "flash-linear-attention": "0.7"}
CAPS |= {"huggingface-hub": "2.9", "modelscope-hub": "0.6"}


@dataclass(frozen=True)
class Preset:
    pythons: str
    everywhere: list[str]
    with_nvidia: list[str]
    needs_vllm: bool = False
    kernels: list[str] = field(default_factory=list)  # for NVIDIA's GPUs, with vLLM or without


def preset(name: str) -> Preset:
    match name:
        case "builtin":
            train = _extra("train")
            vllm = [line for line in _extra("vllm") if line not in train]
            return Preset(">=3.11,<3.14", train, vllm, kernels=_extra("kernels"))
        case "openrlhf":
            return Preset(">=3.11,<3.13", ["openrlhf==0.11.2", "ninja", *_HELPERS], ["openrlhf[vllm]"], True)
        case "verl":
            everywhere = ["verl[verl-core]==0.9.1", "orjson", *_HELPERS]
            return Preset(">=3.11,<3.13", everywhere, ["verl[vllm,fsdp]"], True)
        case _:
            return Preset(">=3.11,<3.14", ["ray[default]>=2.55"], [])


def caps(packages: list[str], with_vllm: bool) -> list[str]:
    """Returns the caps, except on what `packages` names. vLLM pins its own torch, which may be newer."""
    names = [Path(line).name.split("-")[0] if is_file(line) else Requirement(line).name for line in packages]
    lifted: set[str] = {canonicalize_name(name) for name in names} | ({"torch"} if with_vllm else set())
    return [f"{name}<{version}" for name, version in CAPS.items() if name not in lifted]


def _extra(name: str) -> list[str]:
    """Returns an extra of clusterctl itself, so that pyproject.toml alone says what the trainer needs."""
    found = []
    for requirement in map(Requirement, requires("clusterctl") or []):
        marker = requirement.marker
        requirement.marker = None
        if marker and marker.evaluate({"extra": name}) and requirement.name != "clusterctl":
            found.append(str(requirement))
    return sorted(found)


def requirements(inventory: Inventory) -> str:
    """Returns a digest that changes with the preset, the packages, or the content of a local wheel."""
    chosen = preset(inventory.runtime.preset or "builtin")
    files = {line: inventory.local_file(line) for line in inventory.runtime.packages if is_file(line)}
    packages = [sha256(files[line]) if line in files else line for line in _checked(inventory)]
    return digest([chosen.pythons, chosen.everywhere, chosen.with_nvidia + chosen.kernels, sorted(packages)])


def is_file(line: str) -> bool:
    return line.endswith((".whl", ".tar.gz", ".zip")) and "://" not in line


def _checked(inventory: Inventory) -> list[str]:
    for line in inventory.runtime.packages:
        place = f'{inventory.path}: runtime.packages has "{line}"'
        if is_file(line) and not inventory.local_file(line).is_file():
            raise BadInput(f"{place}, but there is no {inventory.local_file(line)}; check the path")
        try:
            is_file(line) or Requirement(line)
        except InvalidRequirement:
            raise BadInput(f'{place}; write a requirement like "wandb>=0.20", or a wheel\'s path') from None
    return inventory.runtime.packages


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
