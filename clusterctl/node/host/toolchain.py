"""Finds the compilers that Triton, DeepSpeed and torch would use, and makes a CUDA toolkit from wheels."""

from __future__ import annotations

import sys
from pathlib import Path

from .. import Refusal
from ..records import RuntimeSpec, Toolchain
from . import runtime

# Searches as Triton does for C, and as torch.utils.cpp_extension does for C++ and nvcc.
_PROBE = """
import json, os, re, shutil, subprocess, sysconfig
def program(variable, *usual):
    named = os.environ.get(variable, "").split()
    return next(filter(None, map(shutil.which, named[:1] or usual)), None)
home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
nvcc = home + "/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
try:
    release = re.search(r"release (\\d+\\.\\d+)", subprocess.check_output([nvcc, "-V"], timeout=20).decode())
except (OSError, subprocess.SubprocessError):
    release = None
print("\\n" + json.dumps({
    "c": program("CC", "gcc", "clang"),
    "c++": program("CXX", "c++"),
    "headers": os.path.exists(sysconfig.get_path("include") + "/Python.h"),
    "nvcc": nvcc,
    "cuda": release and release.group(1),
}))
"""


def find(inside: RuntimeSpec | None, env: dict[str, str]) -> Toolchain:
    """Finds the C, C++ and CUDA compilers, and Python's headers, that a job would use on this node.

    It looks in the runtime `inside`, which may be a container. With no runtime, it looks on the node itself,
    with the variables `env`.
    """
    if inside:
        python, variables = runtime.resolve(**inside)
    else:
        python, variables = runtime.resolve(sys.executable, None, env)
    found = runtime.probe(python, variables, _PROBE)
    if not found:
        raise Refusal(f"{python} could not look for compilers; try it by hand on that node")
    return found


def assemble(environment: Path, unpacked: Path) -> None:
    """Builds a CUDA toolkit folder in `environment`, from nvcc's `unpacked` wheels and torch's CUDA
    libraries.

    The compiler is kept out of site-packages, where vLLM's dependencies put parts of other releases of it.
    """
    home = environment / runtime.TOOLKIT
    next(unpacked.glob("nvidia/cu[0-9]*")).rename(home)
    for part in ("include", "lib"):
        (home / part).mkdir(exist_ok=True)
        for path in environment.glob(f"lib/python*/site-packages/nvidia/cu[0-9]*/{part}/*"):
            _link(home / part / path.name, Path("../..") / path.relative_to(environment))

    for library in sorted((home / "lib").glob("*.so.*")):  # a wheel holds no links, and -lcudart needs one
        unversioned = library.name.partition(".so.")[0] + ".so"
        _link(library.with_name(unversioned), Path(library.name))
    _link(home / "lib64", Path("lib"))


def _link(path: Path, target: Path) -> None:
    if not path.exists():
        path.symlink_to(target)
