"""Locates and inspects the runtime: the Python environment in which Ray and jobs run on this node."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path
from typing import Any

from .. import Refusal, RefusalWithFix
from ..records import ContainerSpec
from . import limits
from .container import stand_in

PACKAGES = ("ray", "aiohttp", "torch", "deepspeed", "transformers", "vllm", "openrlhf")
TOOLKIT = "cuda-toolkit"  # the folder of a built environment that serves as CUDA_HOME; see toolchain.py

# Reads versions without importing any package, which would take seconds.
_VERSIONS = """
import json, os, re, sys
found = {"python": "%d.%d.%d" % sys.version_info[:3]}
for folder in filter(os.path.isdir, reversed(sys.path[1:])):
    for entry in os.listdir(folder):
        match = re.match(r"(\\w+)-([^-]+).*\\.(dist|egg)-info$", entry)
        if match and match.group(1).lower() in sys.argv[1:]:
            found[match.group(1).lower()] = match.group(2)
    if os.path.isfile(folder + "/torch/version.py"):
        match = re.search(r"^cuda\\b.*= *.([0-9.]+)", open(folder + "/torch/version.py").read(), re.M)
        found["cuda"] = match and match.group(1)
print("\\n" + json.dumps(found))
"""


def resolve(
    python: str | None, activate: str | None, env: dict[str, str], container: ContainerSpec | None = None
) -> tuple[str, dict[str, str]]:
    """Returns the path of the runtime's Python, and the environment variables to run it with.

    The login's RAY_ variables are dropped, as they could point at another cluster, and so are its SSH_
    variables, which are valid only during the session. This process's resource limits are also raised, so
    that the programs it starts inherit them.
    """
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):  # for Ray, and for InfiniBand
        limits.raise_soft(limit)
    if container:
        return stand_in(container, python, activate, env)

    login = _activated(activate) if activate else dict(os.environ)
    dropped = ("RAY_", "SSH_", "CLUSTERCTL_")
    variables = {name: value for name, value in login.items() if not name.startswith(dropped)}
    variables.update(env)

    search = variables.get("PATH", os.defpath)
    found = shutil.which(str(Path(python or "python").expanduser()), path=search)
    if not found:
        raise RefusalWithFix(
            f"the runtime's Python {python or 'python'!r} is not there, or cannot be run",
            "set [runtime] python to an interpreter on that node",
        )

    interpreter = Path(found).absolute()
    toolkit = interpreter.parent.parent / TOOLKIT
    if toolkit.is_dir() and "CUDA_HOME" not in env:
        variables["CUDA_HOME"] = str(toolkit)
    return str(interpreter), {**variables, "PATH": f"{interpreter.parent}:{search}"}


def _activated(activate: str) -> dict[str, str]:
    """Runs the inventory's `activate` command in a shell, and returns the resulting environment variables."""
    script = "{ " + activate + "\n} >&2 && env -0"
    output = _run([shutil.which("bash") or "sh", "-c", script], None, f"[runtime] activate = {activate!r}")
    return dict(entry.split("=", 1) for entry in output.split("\0") if "=" in entry)


def versions(
    python: str | None, activate: str | None, env: dict[str, str], container: ContainerSpec | None = None
) -> dict[str, str]:
    """Returns the versions of the runtime's Python, of its main packages, and of torch's CUDA."""
    interpreter, variables = resolve(python, activate, env, container)
    what = "the runtime's container" if container else f"the runtime's Python {interpreter}"
    output = _run([interpreter, "-c", _VERSIONS, *PACKAGES], variables, what)
    try:
        return json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        raise RefusalWithFix(
            f"{interpreter} is not a Python interpreter", "correct [runtime] python"
        ) from None


def probe(python: str, env: dict[str, str], code: str, seconds: float = 60) -> Any:
    """Runs `code` in `python`, and returns the JSON that it prints last, or None if that fails."""
    with contextlib.suppress(subprocess.TimeoutExpired, IndexError, ValueError):
        command = [python, "-B", "-c", code]
        done = subprocess.run(command, env=env, cwd="/", capture_output=True, timeout=seconds)
        return json.loads(done.stdout.splitlines()[-1])
    return None


def _run(command: list[str], env: dict[str, str] | None, what: str) -> str:
    """Runs a command and returns its output. If it fails or takes 60 s, raises Refusal about `what`."""
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise RefusalWithFix(f"{what} did not end in 60 s", "try it by hand on that node") from None
    if done.returncode:
        stderr = done.stderr.decode(errors="replace").strip()[-800:]
        raise Refusal(f"{what} failed with status {done.returncode}: {stderr}")
    return os.fsdecode(done.stdout)
