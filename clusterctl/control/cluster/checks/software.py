"""Checks that each node has a runtime (Python environment) that Ray accepts and that matches
the other nodes'.
"""

import time
from collections.abc import Iterable, Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runtimes import cuda
from clusterctl.control.runtimes.cuda import numbers
from clusterctl.control.runtimes.environment import users_runtime, variables
from clusterctl.control.runtimes.gpu_choice import Problem
from clusterctl.control.ssh.host import Host
from clusterctl.node.checks import health

OLDEST_RAY = (2, 55)
TRAINING = ("torch", "deepspeed", "transformers", "vllm")
CLOCK_SECONDS = 2


def ray(nodes: Nodes) -> Iterator[Finding]:
    """Checks that each node's runtime has a recent Ray, and the same Ray and Python versions as the head.

    Ray refuses a node whose Ray or Python differs from the head's, even in the patch number.
    """
    for name in nodes.hosts:
        yield _runtime(nodes, name)


def _runtime(nodes: Nodes, name: str) -> Finding:
    """Returns the first problem that would keep Ray from running in a node's runtime, or an "ok" finding."""
    facts = nodes.facts[name]
    found = facts["versions"]
    if name not in nodes.runtimes:
        fix = "`clusterctl up` builds it"
        return Finding("runtime", name, "warn", "its environment is not built yet", fix)

    error = facts.get("runtime_error")
    if error:
        return Finding("runtime", name, "fail", error, facts.get("runtime_fix", "correct [runtime]"))
    if "ray" not in found or "aiohttp" not in found:
        lacks = "Ray's dashboard packages" if "ray" in found else "Ray"
        return Finding("runtime", name, "fail", f"the runtime lacks {lacks}", "install ray[default] in it")
    if numbers(found["ray"]) < OLDEST_RAY:
        fix = "upgrade it to {}.{} or later".format(*OLDEST_RAY)
        return Finding("runtime", name, "fail", f"its Ray {found['ray']} is too old", fix)

    head = nodes.inventory.head
    wanted = nodes.facts.get(head, {}).get("versions", {})
    compared = [key for key in ("python", "ray") if key in wanted]
    mismatch = _mismatch(found, wanted, head, compared)
    if mismatch:
        return Finding("runtime", name, "fail", mismatch, "Ray needs the same on every node")
    return Finding("runtime", name, "ok", f"Python {found['python']}, Ray {found['ray']}")


def packages(nodes: Nodes) -> Iterator[Finding]:
    """Checks that the training packages, such as torch and vLLM, have the same versions on every node."""
    known = {name: nodes.facts[name]["versions"] for name in nodes.hosts if nodes.facts[name]["versions"]}
    first = nodes.reference(known)
    for name, found in known.items():
        detail = _mismatch(found, known[first], first, TRAINING)
        if detail:
            yield Finding("packages", name, "fail", detail, "install the same versions on every node")
        else:
            held = ", ".join(f"{key} {found[key]}" for key in TRAINING if key in found)
            yield Finding("packages", name, "ok", held or "no trainer is installed")


def _mismatch(found: dict[str, str], wanted: dict[str, str], other: str, keys: Iterable[str]) -> str:
    """Describes the package versions in which a node differs from the node `other`, or returns
    "" if none do.
    """
    differences = []
    for key in keys:
        own = found.get(key, "missing")
        others = wanted.get(key, "missing")
        if own != others:
            differences.append(f"its {key} is {own} and {other}'s is {others}")
    return ", ".join(differences)


def driver(nodes: Nodes) -> Iterator[Finding]:
    """Checks that each node's torch supports its NVIDIA driver and its GPUs.

    If the runtime is not built yet, it checks that the preset can be built for them.
    """
    inventory = nodes.inventory
    for name in nodes.hosts:
        versions = nodes.facts[name]["versions"]
        gpus = nodes.gpus(name)
        if name not in nodes.runtimes:
            from clusterctl.control.runtimes.needs import why_unsupported

            preset = inventory.runtime.preset or "builtin"
            wanted = inventory.runtime.packages
            problem = why_unsupported(preset, gpus.driver, gpus.capabilities, wanted)
            if problem:
                yield Finding("driver", name, "fail", *problem)
        elif gpus.selected and "torch" in versions:
            torch = cuda.Torch(versions["torch"], versions.get("cuda"))
            problem = torch.problem(gpus.driver, gpus.capabilities)
            if problem:
                fix = problem.fix
                if not users_runtime(inventory, name):
                    fix = "`clusterctl up` builds another runtime"
                yield Finding("driver", name, "fail", problem.cause, fix)
            else:
                detail = f"driver {nodes.facts[name]['driver']} and the GPUs suit CUDA {torch.cuda}"
                yield Finding("driver", name, "ok", detail)


def compiler(nodes: Nodes) -> Iterator[Finding]:
    """Checks that each node's runtime has the compilers that vLLM and DeepSpeed need.

    If the runtime is a container image, the compilers in the image count, and not the node's own.
    """
    image = nodes.inventory.runtime.image
    where = f"in the image {image}, " if image else ""
    fix_where = "in the image, " if image else ""
    for name in nodes.hosts:
        tools = nodes.facts[name]["tools"]
        if not tools:
            continue

        problem = _for_vllm(nodes, name)
        if problem:
            yield Finding("compiler", name, "fail", where + problem.cause, fix_where + problem.fix)
            continue

        problem = _for_deepspeed(nodes, name)
        if problem:
            yield Finding("compiler", name, "warn", where + problem.cause, fix_where + problem.fix)
        elif tools["c++"]:
            yield Finding("compiler", name, "ok", tools["c++"])


def _for_vllm(nodes: Nodes, name: str) -> Problem | None:
    """Returns what a node lacks to compile vLLM's Triton kernels, if the node has vLLM or will get it."""
    gpus = nodes.gpus(name)
    tools = nodes.facts[name]["tools"]
    if not gpus.selected:
        return None
    if name in nodes.runtimes:
        return cuda.triton_problem(tools) if "vllm" in nodes.facts[name]["versions"] else None
    from clusterctl.control.runtimes.needs import without_vllm

    gets_vllm = nodes.inventory.runtime.preset != "ray" and not without_vllm(gpus.driver, gpus.capabilities)
    return cuda.triton_problem(tools | {"headers": True}) if gets_vllm else None  # a preset has Python.h


def _for_deepspeed(nodes: Nodes, name: str) -> Problem | None:
    """Returns what a node lacks to compile DeepSpeed's kernels, or None.

    The result is only a warning, since a user's own environment may have the kernels compiled already.
    """
    versions = nodes.facts[name]["versions"]
    tools = nodes.facts[name]["tools"]
    if "openrlhf" in versions and versions.get("cuda") and nodes.gpus(name).selected:
        exact = variables(nodes.inventory, name).get("DS_SKIP_CUDA_CHECK") != "1"
        return cuda.nvcc_problem(tools, versions["cuda"], "OpenRLHF's optimizer", exact)
    if "deepspeed" in versions and not tools["c++"]:
        cause = "it has no C++ compiler, which DeepSpeed needs to build kernels, as for train.offload"
        return Problem(cause, "install g++, or name one as CXX under [env]")
    return None


def clocks(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node whose clock differs from the head's by more than the measurement can explain."""

    def offset(host: Host) -> tuple[float, float]:
        """Returns the node's offset from this machine's clock, and the uncertainty of that."""
        before = time.time()
        theirs = host.remote(health.now)()
        after = time.time()
        return theirs - (before + after) / 2, (after - before) / 2

    offsets = nodes.each(offset)
    first = nodes.reference(offsets)
    for name, (seconds, uncertainty) in offsets.items():
        first_seconds, first_uncertainty = offsets[first]
        gap = seconds - first_seconds
        if abs(gap) > CLOCK_SECONDS + uncertainty + first_uncertainty:
            direction = "ahead of" if gap > 0 else "behind"
            detail = f"its clock is {abs(gap):.0f} s {direction} {first}'s"
            yield Finding("clock", name, "warn", detail, "turn on time sync: `timedatectl set-ntp true`")
        else:
            yield Finding("clock", name, "ok", f"within {CLOCK_SECONDS} s of {first}'s")
