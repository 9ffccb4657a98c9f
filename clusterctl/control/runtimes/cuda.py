"""Knows which torch and vLLM builds run on which NVIDIA drivers and GPUs, and which compilers they need.

This module does no I/O. The GPU generations are those of "PyTorch CUDA Support Matrix" in PyTorch's
RELEASE.md.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from packaging.version import Version

from clusterctl.control.runtimes.gpu_choice import Problem
from clusterctl.node.records import Toolchain

OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version

# The compute capability with which each GPU generation begins.
TURING = 7.5
AMPERE = 8.0
BLACKWELL = 10.0


def numbers(version: str) -> tuple[int, ...]:
    """Returns the major and minor number of a version: "12.8.1" gives (12, 8)."""
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


@dataclass(frozen=True)
class Torch:
    """A build of torch: its version, and the CUDA version that it was built for."""

    version: str
    cuda: str | None  # None in a CPU build

    @classmethod
    def among(cls, files: Iterable[str]) -> Self | None:
        """Finds the torch build in a list of wheel file names.

        Returns None if there is no torch wheel, or if the names do not show its CUDA version.
        """
        names = "\n".join(files)
        wheel = re.search(r"(?m)^torch-([^-]+)-.*", names)
        if not wheel:
            return None

        version = Version(wheel[1])
        cuda_tag = re.match(r"cu(\d+)(\d)\b", version.local or "")
        if cuda_tag:
            return cls(version.public, f"{cuda_tag[1]}.{cuda_tag[2]}")

        # Before 2.11, the torch on PyPI was built for CUDA 12, and on Arm for CPUs only.
        is_before_2_11 = version.release < (2, 11)
        is_for_arm = re.search(r"manylinux\w+aarch64", wheel[0])
        if version.local == "cpu" or (is_before_2_11 and is_for_arm):
            return cls(version.public, None)

        runtime_package = "nvidia_cuda_runtime_cu12" if is_before_2_11 else "nvidia_cuda_runtime"
        runtime = re.search(rf"(?m)^{runtime_package}-(\d+\.\d+)", names)
        return cls(version.public, runtime[1]) if runtime else None

    def problem(self, driver: int, capabilities: Iterable[float]) -> Problem | None:
        """Returns why this torch build cannot run on the given driver and GPUs, or None if it can."""
        if not self.cuda:
            return Problem("the node has GPUs, but its torch is a CPU build", "install a CUDA build")

        cuda = numbers(self.cuda)
        built_for = f"torch {self.version} is built for CUDA {self.cuda}"
        oldest_driver = OLDEST_DRIVERS.get(cuda[0], max(OLDEST_DRIVERS.values()))
        if driver < oldest_driver:
            cause = f"{built_for}, which needs driver {oldest_driver} or later, and the node has {driver}"
            return Problem(cause, "upgrade the driver, or install torch for an older CUDA")

        oldest, first_unsupported = self._capability_range(cuda)
        for capability in capabilities:
            if oldest <= capability < first_unsupported:
                continue
            cause = f"{built_for}, and has no kernels for a GPU of compute capability {capability}"
            fix = "leave that GPU out of `gpus`"
            if capability >= 5:
                other_cuda = "12.6" if capability < oldest else "12.8 or later"
                fix = f"install torch for CUDA {other_cuda}, or {fix}"
            return Problem(cause, fix)
        return None

    def _capability_range(self, cuda: tuple[int, ...]) -> tuple[float, float]:
        """Returns the lowest compute capability that this build supports, and the first that is too new."""
        if cuda < (12,):
            return 3.7, BLACKWELL
        if cuda < (12, 8):
            return 5.0, BLACKWELL

        supports_volta = cuda < (13,) and (2, 8) <= numbers(self.version) < (2, 11)
        oldest = 7.0 if supports_volta else TURING
        return oldest, math.inf


def sources(driver: int, capabilities: tuple[float, ...]) -> list[tuple[str, str]]:
    """Lists where to get a torch build that runs on the given driver and GPUs, best first.

    Each entry is a version constraint or "", and the name of one of PyTorch's package indexes or "" for PyPI.
    """
    if not driver:
        return [("", "cpu"), ("", "")]
    has_old_gpu = min(capabilities, default=TURING) < TURING
    if driver >= OLDEST_DRIVERS[13] and not has_old_gpu:
        return [("", "")]
    if driver < OLDEST_DRIVERS[12]:
        index = ("", "cu118")
    elif max(capabilities, default=0) < BLACKWELL:
        index = ("", "cu126")  # the one index for CUDA 12 that went on after torch 2.11
    else:
        index = ("torch<2.11" if has_old_gpu else "", "cu128")
    return [index, ("torch<2.11", "")]


def triton_problem(tools: Toolchain) -> Problem | None:
    """Returns the problem if a node lacks a C compiler or Python's headers, or else None.

    vLLM needs both, because Triton compiles a Python module when vLLM starts.
    """
    if not tools["c"]:
        cause = "the node has no C compiler, without which vLLM cannot start"
        return Problem(cause, "install gcc, or name a compiler as CC under [env]")
    if not tools["headers"]:
        cause = "the node's Python has no Python.h, without which vLLM cannot start"
        return Problem(cause, "install that Python's headers (python3-dev or python3-devel)")
    return None


def nvcc_problem(
    tools: Toolchain, cuda: str, needed_by: str, exact: bool, packaged: bool = False
) -> Problem | None:
    """Returns why a node's compilers cannot build CUDA code for a torch of CUDA version `cuda`, or None.

    `needed_by` names the software to compile, for the message. torch needs an nvcc of the same major version.
    With `exact`, the minor version must match too from CUDA 13 on, as DeepSpeed requires. `packaged` means
    that clusterctl installs a matching nvcc itself.
    """
    if not tools["c++"]:
        cause = f"the node has no C++ compiler, which {needed_by} needs"
        return Problem(cause, "install g++, or name a compiler as CXX under [env]")

    parts_to_match = 2 if exact and numbers(cuda) >= (13,) else 1
    wanted = ".".join(cuda.split(".")[:parts_to_match])
    installed = numbers(tools["cuda"] or "")[:parts_to_match]
    if packaged or installed == numbers(wanted):
        return None

    found = f"{tools['nvcc']} is of CUDA {tools['cuda']}" if tools["cuda"] else f"there is no {tools['nvcc']}"
    cause = f"{needed_by} needs the nvcc of CUDA {wanted}, and {found}"
    return Problem(cause, f"install the CUDA {cuda} toolkit, and name its folder as CUDA_HOME under [env]")
