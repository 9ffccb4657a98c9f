"""Resolves what every node installs, once, and records it as a `Lock`."""

import contextlib
import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from clusterctl.common.config.inventory import Inventory
from clusterctl.control import console
from clusterctl.control.runtimes import cuda, downloads, needs, presets
from clusterctl.control.runtimes.needs import names_of
from clusterctl.control.runtimes.resolver import Platform, Resolver, interpreter
from clusterctl.control.ssh.fleet import Failures, failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node.records import File, InstallSet, Interpreter, Lock, NodePlatform

ProbedNodes = dict[str, NodePlatform]  # by name
_COMPILER = ["nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-cccl"]


def fits(lock: Lock, node: NodePlatform) -> bool:
    python = lock["python"]
    return (
        node["arch"] == lock["arch"]
        and Version(node["glibc"]) >= Version(lock["glibc"])
        and needs.suits(lock, node["driver"], node.get("capabilities", ()))
        and ("archive" in python or (python["version"], python["path"]) in _pythons(node, headers=False))
    )


def missing_compilers(nodes: ProbedNodes, names: list[str], packaged: bool) -> Failures:
    """Returns the nodes that lack a compiler which these packages call when they run."""
    problems = {name: needs.to_run(node, names, packaged) for name, node in nodes.items()}
    return {name: Error(str(problem)) for name, problem in problems.items() if problem}


def _pythons(node: NodePlatform, headers: bool) -> set[tuple[str, str]]:
    return {(found["version"], found["path"]) for found in node["pythons"] if found["headers"] or not headers}


def make(inventory: Inventory, hosts: list[Host], nodes: ProbedNodes) -> Lock:
    """Resolves the runtime. Whatever can be known not to work is refused before the first download."""
    name = inventory.runtime.preset or "builtin"
    resolver, python, files = _resolve(inventory, name, nodes)
    names = names_of(files)
    toolkit = _toolkit(resolver, names)
    failures = missing_compilers(nodes, names, bool(toolkit))
    if failures:
        raise failed(failures, "nothing was installed:")
    builder = _builder(hosts, nodes, names, bool(toolkit))

    files = downloads.summed(files)
    toolkit = downloads.summed(toolkit)
    if "archive" in python:
        try:
            [python["archive"]] = downloads.summed([python["archive"]])
        except Error as error:
            fix = "UV_PYTHON_INSTALL_MIRROR may name a mirror or a folder of Pythons"
            raise Error(f"{error}. {fix}") from None
    wheels = [file for file in files if file["name"].endswith(".whl")]
    parts = InstallSet(python=python, uv=downloads.uv_for(resolver), wheels=wheels, toolkit=toolkit)
    sources = [file for file in files if file not in wheels]
    parts["wheels"] += [downloads.built(inventory, builder, resolver, parts, source) for source in sources]
    digest = presets.requirements(inventory)
    least = resolver.platform
    checksums = [file["sha256"] for file in parts["wheels"] + toolkit]
    folder = f"{name}-" + presets.digest([digest, python["version"], python.get("path"), checksums])
    return Lock(name=folder, wish=digest, arch=least.arch, glibc=least.glibc, driver=least.driver, **parts)


def _resolve(inventory: Inventory, name: str, nodes: ProbedNodes) -> tuple[Resolver, Interpreter, list[File]]:
    preset = presets.preset(name)
    least = least_of(nodes)
    least["capabilities"] = tuple(sorted({each for node in nodes.values() for each in node["capabilities"]}))
    packages = [
        inventory.local_file(line).as_uri() if presets.is_file(line) else line
        for line in inventory.runtime.packages
    ]
    for_gpus = _for_gpus(name, least["driver"], packages, least["capabilities"])
    python = _python(nodes, preset.pythons, least["arch"])
    console.say(f"Resolving the runtime {name} for Python {python['version']} on {least['arch']}")
    platform = Platform.of(least, python["version"])
    caps = presets.caps(inventory.runtime.packages, with_vllm=bool(for_gpus) or needs.names_vllm(packages))
    kernels = preset.kernels if platform.driver else []
    resolver = Resolver(platform, caps)
    wanted = [*preset.everywhere, *for_gpus, *kernels, *packages]
    files = resolver.files(wanted, without=[] if platform.driver else ["flash-attn"])
    _check_builds(names_of(files), packages, platform)
    return resolver, python, files


def _check_builds(names: list[str], packages: list[str], platform: Platform) -> None:
    if not platform.driver and any(name.startswith("nvidia_cublas") for name in names):
        console.warn("no CPU build of torch could be had, so the nodes get one for CUDA, of several GB")
    problem = needs.without_vllm(platform.driver, platform.capabilities)
    if problem and platform.driver and needs.has_published_vllm(names, packages):
        raise BadInput(str(problem))


def _toolkit(resolver: Resolver, names: list[str]) -> list[File]:
    """Returns the wheels of the compiler for torch's CUDA, if one is needed. They exist from CUDA 13 on."""
    torch = cuda.Torch.among(names)
    needed = needs.nvcc_user(names) or any(re.fullmatch(needs.FLASH_ATTN, name) for name in names)
    if needed and torch and torch.cuda and cuda.numbers(torch.cuda) >= (13,):
        with contextlib.suppress(BadInput):  # a folder of wheels may lack it; then the node's own must do
            return resolver.files([f"{part}=={torch.cuda}.*" for part in _COMPILER], ["nvidia-cuda-runtime"])
    return []


def _builder(hosts: list[Host], nodes: ProbedNodes, names: list[str], packaged: bool) -> Host:
    """Chooses the node that builds the source packages."""
    problems = {name: needs.to_build(node, names, packaged) for name, node in nodes.items()}

    def rank(host: Host) -> tuple[bool, bool, int]:
        node = nodes[host.name]  # what is compiled against an older glibc runs with a newer one
        return not problems[host.name], bool(node["driver"]), -Version(node["glibc"]).minor

    builder = max(hosts, key=rank)
    problem = problems[builder.name]
    if problem:
        raise failed({builder.name: Error(str(problem))}, "nothing was installed:")
    return builder


def least_of(nodes: ProbedNodes) -> NodePlatform:
    """Returns the nodes' processor, and the oldest glibc and NVIDIA driver among them."""
    if len({node["arch"] for node in nodes.values()}) > 1:
        kinds = ", ".join(f"{name} is {node['arch']}" for name, node in nodes.items())
        raise BadInput(f"one environment cannot serve all nodes: {kinds}; give some a `python` of their own")
    return {
        "arch": next(iter(nodes.values()))["arch"],
        "glibc": min((node["glibc"] for node in nodes.values()), key=Version),
        "driver": min((node["driver"] for node in nodes.values() if node["driver"]), default=0),
    }


def _python(nodes: ProbedNodes, allowed: str, arch: str) -> Interpreter:
    """Chooses the Python. Ray wants one patch version everywhere, and Triton needs Python's headers."""
    common = set.intersection(*(_pythons(node, bool(node["driver"])) for node in nodes.values()))
    usable = [(version, path) for version, path in common if version in SpecifierSet(allowed)]
    if usable:
        version, path = max(usable, key=lambda python: (Version(python[0]), python[1]))
        return {"version": version, "path": path}
    version, archive = interpreter(arch, allowed)
    console.say(f"The nodes have no Python {allowed} in common, so they get Python {version}")
    return {"version": version, "archive": archive}


def _for_gpus(name: str, driver: int, packages: list[str], capabilities: tuple[float, ...] = ()) -> list[str]:
    preset = presets.preset(name)
    problem = needs.obstacle(name, driver, capabilities, packages)
    if problem:
        raise BadInput(str(problem))
    if not driver or not preset.with_nvidia:
        return []
    if preset.needs_vllm or not (why := needs.without_vllm(driver, capabilities)):
        return preset.with_nvidia
    if not needs.names_vllm(packages):
        console.warn(f"{why.cause}, so vLLM is left out and sampling will be slower; {why.fix}")
    return []
