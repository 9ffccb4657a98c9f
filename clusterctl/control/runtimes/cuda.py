"""Which builds of torch and vLLM run on which drivers and cards, and which compilers they need. No I/O.

The generations are those of "PyTorch CUDA Support Matrix" in PyTorch's RELEASE.md.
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
TURING, AMPERE, BLACKWELL = 7.5, 8.0, 10.0  # compute capabilities


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None  # None in a CPU build

    @classmethod
    def among(cls, files: Iterable[str]) -> Self | None:
        """Returns the build of torch among these wheel names, if the names say which CUDA it is for."""
        names = "\n".join(files)
        wheel = re.search(r"(?m)^torch-([^-]+)-.*", names)
        if not wheel:
            return None
        version = Version(wheel[1])
        early = version.release < (2, 11)  # until then PyPI's was for CUDA 12, and on Arm for CPUs
        tag = re.match(r"cu(\d+)(\d)\b", version.local or "")
        if tag:
            return cls(version.public, f"{tag[1]}.{tag[2]}")
        if version.local == "cpu" or (early and re.search(r"manylinux\w+aarch64", wheel[0])):
            return cls(version.public, None)
        runtime = re.search(rf"(?m)^nvidia_cuda_runtime{'_cu12' if early else ''}-(\d+\.\d+)", names)
        return cls(version.public, runtime[1]) if runtime else None

    def problem(self, driver: int, capabilities: Iterable[float]) -> Problem | None:
        """Returns why this build cannot use such GPUs, if it cannot."""
        if not self.cuda:
            return Problem("it has GPUs, but its torch is a CPU build", "install a CUDA build")
        cuda = numbers(self.cuda)
        what = f"torch {self.version} is built for CUDA {self.cuda}"
        if driver < (least := OLDEST_DRIVERS.get(cuda[0], max(OLDEST_DRIVERS.values()))):
            cause = f"{what}, which needs driver {least} or later, and it has {driver}"
            return Problem(cause, "upgrade the driver, or install torch for an older CUDA")
        oldest, beyond = self._generations(cuda)
        for capability in capabilities:
            if not oldest <= capability < beyond:
                other = "12.6" if capability < oldest else "12.8 or later"
                rebuild = f"install torch for CUDA {other}, or " if capability >= 5 else ""
                cause = f"{what}, and has no kernels for a GPU of compute capability {capability}"
                return Problem(cause, f"{rebuild}leave that card out of `gpus`")
        return None

    def _generations(self, cuda: tuple[int, ...]) -> tuple[float, float]:
        if cuda < (12, 8):
            return 3.7 if cuda < (12,) else 5.0, BLACKWELL
        has_volta = cuda < (13,) and (2, 8) <= numbers(self.version) < (2, 11)
        return 7.0 if has_volta else TURING, math.inf


def sources(driver: int, capabilities: tuple[float, ...]) -> list[tuple[str, str]]:
    """Returns where to get torch for such GPUs, best first: a constraint, and torch's index or "" (PyPI)."""
    if not driver:
        return [("", "cpu"), ("", "")]
    old = min(capabilities, default=TURING) < TURING
    if driver >= OLDEST_DRIVERS[13] and not old:
        return [("", "")]
    if driver < OLDEST_DRIVERS[12]:
        index = ("", "cu118")
    elif max(capabilities, default=0) < BLACKWELL:
        index = ("", "cu126")  # the one index for CUDA 12 that went on after torch 2.11
    else:
        index = ("torch<2.11" if old else "", "cu128")
    return [index, ("torch<2.11", "")]


def triton_problem(tools: Toolchain) -> Problem | None:
    """Returns why Triton could not compile the Python module that vLLM needs as it starts."""
    if not tools["c"]:
        cause = "it has no C compiler, without which vLLM cannot start"
        return Problem(cause, "install gcc, or name a compiler as CC under [env]")
    if not tools["headers"]:
        cause = "its Python has no Python.h, without which vLLM cannot start"
        return Problem(cause, "install that Python's headers (python3-dev or python3-devel)")
    return None


def nvcc_problem(
    tools: Toolchain, cuda: str, user: str, exact: bool, packaged: bool = False
) -> Problem | None:
    """Returns why `user` cannot be compiled for a torch built for `cuda`. `packaged`: we install the nvcc.

    torch wants the same major version. DeepSpeed is `exact`: from CUDA 13 on, it wants the same minor too.
    """
    if not tools["c++"]:
        cause = f"it has no C++ compiler, which {user} needs"
        return Problem(cause, "install g++, or name a compiler as CXX under [env]")
    digits = 2 if exact and numbers(cuda) >= (13,) else 1
    wanted = ".".join(cuda.split(".")[:digits])
    if packaged or numbers(tools["cuda"] or "")[:digits] == numbers(wanted):
        return None
    has = f"{tools['nvcc']} is of CUDA {tools['cuda']}" if tools["cuda"] else f"there is no {tools['nvcc']}"
    cause = f"{user} needs the nvcc of CUDA {wanted}, and {has}"
    return Problem(cause, f"install the CUDA {cuda} toolkit, and name its folder as CUDA_HOME under [env]")
