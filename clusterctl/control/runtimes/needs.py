"""Checks that nodes have the GPUs, drivers and compilers that a runtime's packages need.

These checks run before anything is downloaded.
"""

import re

from packaging.version import Version

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.runtimes import cuda, presets
from clusterctl.control.runtimes.gpu_choice import GpuChoice, Problem
from clusterctl.node.records import File, Lock, NodePlatform

FLASH_ATTN = r"flash.attn-.*\.tar\.gz"  # the source archive; it is published in no other form
_VLLM_FOR_CUDA_13 = Version("0.20")  # the first release whose wheels on PyPI are for CUDA 13


def why_unsupported(
    name: str, driver: int, capabilities: tuple[float, ...], packages: list[str]
) -> Problem | None:
    """Returns why the runtime preset `name` cannot run on the given driver and GPUs, or None if it can."""
    preset = presets.preset(name)
    if not driver or not preset.with_nvidia:
        return None

    oldest = min(capabilities, default=cuda.AMPERE)
    if preset.needs_vllm and oldest < cuda.AMPERE:
        cause = f"the preset {name} needs flash-attn, which needs GPUs of compute capability {cuda.AMPERE}"
        fix = 'use preset = "builtin", or leave that GPU out of `gpus`'
        return Problem(f"{cause} (Ampere) or later, and one has {oldest}", fix)

    oldest_driver = cuda.OLDEST_DRIVERS[12]
    if driver < oldest_driver:
        cause = f"the torch of the preset {name} needs NVIDIA's driver {oldest_driver} or later"
        fix = f"upgrade the driver, best to {presets.VLLM_DRIVER} or later"
        return Problem(f"{cause}, and a node has {driver}", fix)

    vllm_problem = without_vllm(driver, capabilities)
    if preset.needs_vllm and vllm_problem and not names_vllm(packages):
        return Problem(f"the preset {name} needs vLLM, but {vllm_problem.cause}", vllm_problem.fix)
    return None


def without_vllm(driver: int, capabilities: tuple[float, ...]) -> Problem | None:
    """Returns why vLLM's published wheels cannot run on the given driver and GPUs, or None if they can."""
    oldest = min(capabilities, default=cuda.TURING)
    if oldest < cuda.TURING:
        cause = f"vLLM's wheels need GPUs of compute capability {cuda.TURING} or later, and one has {oldest}"
        return Problem(cause, "leave that GPU out of the inventory's `gpus` if there are newer ones")
    if driver < presets.VLLM_DRIVER:
        cause = f"vLLM's wheels need NVIDIA's driver {presets.VLLM_DRIVER} or later, and a node has {driver}"
        return Problem(cause, "upgrade the driver, or add a CUDA 12 wheel of vLLM to runtime.packages")
    return None


def names_of(files: list[File]) -> list[str]:
    return [file["name"] for file in files]


def holds(names: list[str], package: str) -> bool:
    """True if one of the file names is a wheel or source archive of `package`."""
    return any(name.startswith(f"{package}-") for name in names)


def suits(lock: Lock, driver: int, capabilities: tuple[float, ...]) -> bool:
    """True if a lock's packages run on the given driver and GPUs. Any lock suits a node without GPUs."""
    if not driver:
        return True
    if not 0 < lock["driver"] <= driver:
        return False

    torch = cuda.Torch.among(names_of(lock["wheels"]))
    return torch is None or torch.problem(driver, capabilities) is None


def could_gain_vllm(inventory: Inventory, lock: Lock, gpus: list[GpuChoice]) -> bool:
    """True if the installed runtime lacks the preset's vLLM, although all nodes' GPUs can now run it.

    That happens after a driver upgrade, or when an old GPU is removed. `gpus` has an entry for every node.
    """
    in_use = [choice for choice in gpus if choice.selected]
    if not in_use:
        return False

    preset = presets.preset(inventory.runtime.preset or "builtin")
    if not preset.with_nvidia or holds(names_of(lock["wheels"]), "vllm"):
        return False
    return not any(without_vllm(choice.driver, choice.capabilities) for choice in in_use)


def names_vllm(packages: list[str]) -> bool:
    """True if a list of requirements includes vLLM itself, by name or as a wheel."""
    return any(re.search(r"(^|/)vllm(?![_-]?[a-z])", line) for line in packages)


def has_published_vllm(names: list[str], packages: list[str]) -> bool:
    """True if the resolved wheels include PyPI's vLLM for CUDA 13, and not a build that the user supplied."""
    files_and_urls = [line for line in packages if presets.is_file(line) or "://" in line]
    if names_vllm(files_and_urls):
        return False

    versions = [Version(name.split("-")[1]) for name in names if name.startswith("vllm-")]
    return any(version >= _VLLM_FOR_CUDA_13 and not version.local for version in versions)


def nvcc_user(names: list[str]) -> str | None:
    """Returns the name of the software among these packages that runs nvcc when a job starts, or None."""
    return "OpenRLHF's optimizer" if holds(names, "openrlhf") else None


def to_run(node: NodePlatform, names: list[str], packaged: bool) -> Problem | None:
    """Returns which compiler a GPU node lacks to run the packages in `names`, or None if it lacks none.

    `packaged` means that a CUDA toolkit is installed with the packages.
    """
    tools = node["tools"]
    torch = cuda.Torch.among(names)
    if not node["driver"]:
        return None

    if holds(names, "vllm"):
        # The lock's Python is chosen to have its headers.
        problem = cuda.triton_problem(tools | {"headers": True})
        if problem:
            return problem

    needed_by = nvcc_user(names)
    if torch and torch.cuda and needed_by:
        exact = node["env"].get("DS_SKIP_CUDA_CHECK") != "1"
        uses_packaged_nvcc = packaged and "CUDA_HOME" not in node["env"]
        return cuda.nvcc_problem(tools, torch.cuda, needed_by, exact, uses_packaged_nvcc)
    return None


def to_build(node: NodePlatform, names: list[str], packaged: bool) -> Problem | None:
    """Returns which compiler a node lacks to build flash-attn, or None if none, or if no build is needed."""
    torch = cuda.Torch.among(names)
    builds_flash_attn = any(re.fullmatch(FLASH_ATTN, name) for name in names)
    if not (torch and torch.cuda and builds_flash_attn):
        return None

    uses_packaged_nvcc = packaged and "CUDA_HOME" not in node["env"]
    problem = cuda.nvcc_problem(
        node["tools"], torch.cuda, "the build of flash-attn", exact=False, packaged=uses_packaged_nvcc
    )
    if not problem:
        return None
    return Problem(problem.cause, f"{problem.fix}; or add a wheel of it to runtime.packages")
