"""What a preset or a lock needs of GPU nodes. All of it is checked before anything is downloaded."""

import re

from packaging.version import Version

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.runtimes import cuda, presets
from clusterctl.control.runtimes.gpu_choice import GpuChoice, Problem
from clusterctl.node.records import File, Lock, NodePlatform

FLASH_ATTN = r"flash.attn-.*\.tar\.gz"  # the source archive; it is published in no other form
_VLLM_FOR_CUDA_13 = Version("0.20")  # the first release whose wheels on PyPI are for CUDA 13


def obstacle(name: str, driver: int, capabilities: tuple[float, ...], packages: list[str]) -> Problem | None:
    """Returns why the preset cannot be built for such GPUs at all."""
    preset = presets.preset(name)
    oldest = min(capabilities, default=cuda.AMPERE)
    if not driver or not preset.with_nvidia:
        return None
    if preset.needs_vllm and oldest < cuda.AMPERE:
        cause = f"the preset {name} needs flash-attn, which needs GPUs of compute capability {cuda.AMPERE}"
        fix = 'use preset = "builtin", or leave that card out of `gpus`'
        return Problem(f"{cause} (Ampere) or later, and one has {oldest}", fix)
    if driver < (least := cuda.OLDEST_DRIVERS[12]):
        cause = f"the torch of the preset {name} needs NVIDIA's driver {least} or later"
        fix = f"upgrade the driver, best to {presets.VLLM_DRIVER} or later"
        return Problem(f"{cause}, and a node has {driver}", fix)
    if preset.needs_vllm and (why := without_vllm(driver, capabilities)) and not names_vllm(packages):
        return Problem(f"the preset {name} needs vLLM, but {why.cause}", why.fix)
    return None


def without_vllm(driver: int, capabilities: tuple[float, ...]) -> Problem | None:
    """Returns why the published wheels of vLLM cannot use such GPUs."""
    oldest = min(capabilities, default=cuda.TURING)
    if oldest < cuda.TURING:
        cause = f"vLLM's wheels need GPUs of compute capability {cuda.TURING} or later, and one has {oldest}"
        return Problem(cause, "leave that card out of `gpus` if there are newer ones")
    if driver < presets.VLLM_DRIVER:
        cause = f"vLLM's wheels need NVIDIA's driver {presets.VLLM_DRIVER} or later, and a node has {driver}"
        return Problem(cause, "upgrade the driver, or add a CUDA 12 wheel of vLLM to runtime.packages")
    return None


def names_of(files: list[File]) -> list[str]:
    return [file["name"] for file in files]


def holds(names: list[str], package: str) -> bool:
    return any(name.startswith(f"{package}-") for name in names)


def suits(lock: Lock, driver: int, capabilities: tuple[float, ...]) -> bool:
    """Whether the lock's packages run on such GPUs."""
    if not driver:
        return True
    torch = cuda.Torch.among(names_of(lock["wheels"]))
    return 0 < lock["driver"] <= driver and not (torch and torch.problem(driver, capabilities))


def could_gain_vllm(inventory: Inventory, lock: Lock, gpus: list[GpuChoice]) -> bool:
    """Whether vLLM was left out for a driver or a card that is gone. `gpus` are those of all the nodes."""
    using = [choice for choice in gpus if choice.cards]
    return (
        bool(using and presets.preset(inventory.runtime.preset or "builtin").with_nvidia)
        and not holds(names_of(lock["wheels"]), "vllm")
        and not any(without_vllm(choice.driver, choice.capabilities) for choice in using)
    )


def names_vllm(packages: list[str]) -> bool:
    return any(re.search(r"(^|/)vllm(?![_-]?[a-z])", line) for line in packages)


def has_published_vllm(names: list[str], packages: list[str]) -> bool:
    """Whether these wheels hold PyPI's vLLM for CUDA 13, rather than a build that the user chose."""
    own = any(names_vllm([line]) and (presets.is_file(line) or "://" in line) for line in packages)
    versions = [Version(name.split("-")[1]) for name in names if name.startswith("vllm-")]
    return not own and any(version >= _VLLM_FOR_CUDA_13 and not version.local for version in versions)


def nvcc_user(names: list[str]) -> str | None:
    """Returns what among these packages compiles CUDA code on every GPU node when a job starts."""
    return "OpenRLHF's optimizer" if holds(names, "openrlhf") else None


def to_run(node: NodePlatform, names: list[str], packaged: bool) -> Problem | None:
    """Returns what the node lacks to run these packages. `packaged`: a CUDA toolkit comes with them."""
    tools = node["tools"]
    torch = cuda.Torch.among(names)
    if not node["driver"]:
        return None
    # The lock's Python is chosen to have its headers.
    if holds(names, "vllm") and (problem := cuda.triton_problem(tools | {"headers": True})):
        return problem
    if torch and torch.cuda and (user := nvcc_user(names)):
        exact = node["env"].get("DS_SKIP_CUDA_CHECK") != "1"
        return cuda.nvcc_problem(tools, torch.cuda, user, exact, packaged and "CUDA_HOME" not in node["env"])
    return None


def to_build(node: NodePlatform, names: list[str], packaged: bool) -> Problem | None:
    """Returns what the node lacks to compile flash-attn, if that is among these packages."""
    torch = cuda.Torch.among(names)
    if not (torch and torch.cuda and any(re.fullmatch(FLASH_ATTN, name) for name in names)):
        return None
    ours = packaged and "CUDA_HOME" not in node["env"]
    problem = cuda.nvcc_problem(node["tools"], torch.cuda, "the build of flash-attn", False, ours)
    return problem and Problem(problem.cause, f"{problem.fix}; or add a wheel of it to runtime.packages")
