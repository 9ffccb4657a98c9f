"""Checks that each node has a runtime that Ray will accept, and that agrees with the other nodes'."""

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
    """Ray refuses a node whose Ray, or Python down to the patch number, differs from the head's."""
    head = nodes.inventory.head
    wanted = nodes.facts.get(head, {}).get("versions", {})
    for name in nodes.hosts:
        found = nodes.facts[name]["versions"]
        if name not in nodes.runtimes:
            fix = "`clusterctl up` builds it"
            yield Finding("runtime", name, "warn", "its environment is not built yet", fix)
        elif error := nodes.facts[name].get("runtime_error"):
            fix = nodes.facts[name].get("runtime_fix", "mend [runtime]")
            yield Finding("runtime", name, "fail", error, fix)
        elif "ray" not in found or "aiohttp" not in found:
            lacks = "Ray's dashboard packages" if "ray" in found else "Ray"
            yield Finding("runtime", name, "fail", f"the runtime lacks {lacks}", "install ray[default] in it")
        elif numbers(found["ray"]) < OLDEST_RAY:
            fix = "upgrade it to {}.{} or later".format(*OLDEST_RAY)
            yield Finding("runtime", name, "fail", f"its Ray {found['ray']} is too old", fix)
        elif detail := _mismatch(found, wanted, head, [key for key in ("python", "ray") if key in wanted]):
            yield Finding("runtime", name, "fail", detail, "Ray needs the same on every node")
        else:
            yield Finding("runtime", name, "ok", f"Python {found['python']}, Ray {found['ray']}")


def packages(nodes: Nodes) -> Iterator[Finding]:
    known = {name: found for name in nodes.hosts if (found := nodes.facts[name]["versions"])}
    first = nodes.reference(known)
    for name, found in known.items():
        detail = _mismatch(found, known[first], first, TRAINING)
        if detail:
            yield Finding("packages", name, "fail", detail, "install the same versions on every node")
        else:
            held = ", ".join(f"{key} {found[key]}" for key in TRAINING if key in found)
            yield Finding("packages", name, "ok", held or "no trainer is installed")


def _mismatch(found: dict[str, str], wanted: dict[str, str], other: str, keys: Iterable[str]) -> str:
    """Describes the versions in which a node differs from the node `other`."""
    pairs = [(key, found.get(key, "missing"), wanted.get(key, "missing")) for key in keys]
    return ", ".join(f"its {key} is {own} and {other}'s is {its}" for key, own, its in pairs if own != its)


def driver(nodes: Nodes) -> Iterator[Finding]:
    """Checks that torch suits the driver and the chosen GPUs, or that an unbuilt preset can be built."""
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
                fix = (
                    problem.fix
                    if users_runtime(inventory, name)
                    else "`clusterctl up` builds another runtime"
                )
                yield Finding("driver", name, "fail", problem.cause, fix)
            else:
                detail = f"driver {nodes.facts[name]['driver']} and the GPUs suit CUDA {torch.cuda}"
                yield Finding("driver", name, "ok", detail)


def compiler(nodes: Nodes) -> Iterator[Finding]:
    """Checks the compilers inside the runtime. For an image, they are not the node's."""
    image = nodes.inventory.runtime.image
    where, fix_where = (f"in the image {image}, ", "in the image, ") if image else ("", "")
    for name in nodes.hosts:
        tools = nodes.facts[name]["tools"]
        if not tools:
            continue
        problem = _for_vllm(nodes, name)
        if problem:
            yield Finding("compiler", name, "fail", where + problem.cause, fix_where + problem.fix)
        elif problem := _for_deepspeed(nodes, name):
            yield Finding("compiler", name, "warn", where + problem.cause, fix_where + problem.fix)
        elif tools["c++"]:
            yield Finding("compiler", name, "ok", tools["c++"])


def _for_vllm(nodes: Nodes, name: str) -> Problem | None:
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
    """This is only a warning, since a user's own environment may have its kernels compiled already."""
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
    def offset(host: Host) -> tuple[float, float]:
        """Returns the node's offset from this machine's clock, and the uncertainty of that."""
        before = time.time()
        theirs = host.remote(health.now)()
        after = time.time()
        return theirs - (before + after) / 2, (after - before) / 2

    offsets = nodes.each(offset)
    first = nodes.reference(offsets)
    for name, (seconds, doubt) in offsets.items():
        gap = seconds - offsets[first][0]
        if abs(gap) > CLOCK_SECONDS + doubt + offsets[first][1]:
            detail = f"its clock is {abs(gap):.0f} s {'ahead of' if gap > 0 else 'behind'} {first}'s"
            yield Finding("clock", name, "warn", detail, "turn on time sync: `timedatectl set-ntp true`")
        else:
            yield Finding("clock", name, "ok", f"within {CLOCK_SECONDS} s of {first}'s")
