"""Resolves the inventory's [runtime] into a `Lock`: the exact Python and wheels that every node installs."""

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
    """True if a lock's Python and packages can run on a node, given its CPU, glibc, GPUs and Pythons."""
    if node["arch"] != lock["arch"] or Version(node["glibc"]) < Version(lock["glibc"]):
        return False
    if not needs.suits(lock, node["driver"], node.get("capabilities", ())):
        return False

    python = lock["python"]
    if "archive" in python:  # the lock brings its own Python
        return True
    return (python["version"], python["path"]) in _pythons(node, headers=False)


def missing_compilers(nodes: ProbedNodes, names: list[str], packaged: bool) -> Failures:
    """Returns an error for each node that lacks a compiler which the packages need at run time.

    `names` are the packages' file names. `packaged` means that a CUDA toolkit is installed with them.
    """
    problems = {name: needs.to_run(node, names, packaged) for name, node in nodes.items()}
    return {name: Error(str(problem)) for name, problem in problems.items() if problem}


def _pythons(node: NodePlatform, headers: bool) -> set[tuple[str, str]]:
    """Returns the version and path of each Python on a node. With `headers`, only of those with Python.h."""
    return {(found["version"], found["path"]) for found in node["pythons"] if found["headers"] or not headers}


def make(inventory: Inventory, hosts: list[Host], nodes: ProbedNodes) -> Lock:
    """Resolves the runtime's packages for all nodes, builds any source packages, and returns the lock.

    Problems that can be foreseen, such as a missing compiler, are raised before the first download.
    """
    preset_name = inventory.runtime.preset or "builtin"
    resolver, python, files = _resolve(inventory, preset_name, nodes)
    names = names_of(files)
    toolkit = _toolkit(resolver, names)
    failures = missing_compilers(nodes, names, bool(toolkit))
    if failures:
        raise failed(failures, "nothing was installed:")
    builder = _builder(hosts, nodes, names, bool(toolkit))

    files = downloads.with_checksums(files)
    toolkit = downloads.with_checksums(toolkit)
    if "archive" in python:
        try:
            [python["archive"]] = downloads.with_checksums([python["archive"]])
        except Error as error:
            fix = "UV_PYTHON_INSTALL_MIRROR may name a mirror or a folder of Pythons"
            raise Error(f"{error}. {fix}") from None

    wheels = [file for file in files if file["name"].endswith(".whl")]
    sources = [file for file in files if file not in wheels]
    parts = InstallSet(python=python, uv=downloads.uv_for(resolver), wheels=wheels, toolkit=toolkit)
    parts["wheels"] += [
        downloads.wheel_from_source(inventory, builder, resolver, parts, source) for source in sources
    ]

    requirements = presets.requirements(inventory)
    checksums = [file["sha256"] for file in parts["wheels"] + toolkit]
    digest = presets.digest([requirements, python["version"], python.get("path"), checksums])
    platform = resolver.platform
    return Lock(
        name=f"{preset_name}-{digest}",
        wish=requirements,
        arch=platform.arch,
        glibc=platform.glibc,
        driver=platform.driver,
        **parts,
    )


def _resolve(inventory: Inventory, name: str, nodes: ProbedNodes) -> tuple[Resolver, Interpreter, list[File]]:
    """Chooses the Python and the package files for the preset `name` plus the inventory's own packages."""
    preset = presets.preset(name)
    common = least_of(nodes)
    capabilities: set[float] = set()
    for node in nodes.values():
        capabilities.update(node["capabilities"])
    common["capabilities"] = tuple(sorted(capabilities))

    packages = [
        inventory.local_file(line).as_uri() if presets.is_file(line) else line
        for line in inventory.runtime.packages
    ]
    for_gpus = _for_gpus(name, common["driver"], packages, common["capabilities"])
    python = _python(nodes, preset.pythons, common["arch"])
    console.say(f"Resolving the runtime {name} for Python {python['version']} on {common['arch']}")

    platform = Platform.of(common, python["version"])
    with_vllm = bool(for_gpus) or needs.names_vllm(packages)
    resolver = Resolver(platform, presets.caps(inventory.runtime.packages, with_vllm))
    kernels = preset.kernels if platform.driver else []
    excluded = [] if platform.driver else ["flash-attn"]
    files = resolver.files([*preset.everywhere, *for_gpus, *kernels, *packages], without=excluded)

    _check_builds(names_of(files), packages, platform)
    return resolver, python, files


def _check_builds(names: list[str], packages: list[str], platform: Platform) -> None:
    """Warns if CPU nodes would get a CUDA build of torch, and refuses a vLLM that the GPUs cannot run."""
    if not platform.driver and any(name.startswith("nvidia_cublas") for name in names):
        console.warn("no CPU build of torch was found, so the nodes get a CUDA build, which takes several GB")
    problem = needs.without_vllm(platform.driver, platform.capabilities)
    if problem and platform.driver and needs.has_published_vllm(names, packages):
        raise BadInput(str(problem))


def _toolkit(resolver: Resolver, names: list[str]) -> list[File]:
    """Returns the wheels of the CUDA compiler that matches torch, if any of the packages needs nvcc.

    Such wheels exist only from CUDA 13 on. Without them the list is empty, and the nodes need their own nvcc.
    """
    torch = cuda.Torch.among(names)
    needed = needs.nvcc_user(names) or any(re.fullmatch(needs.FLASH_ATTN, name) for name in names)
    if needed and torch and torch.cuda and cuda.numbers(torch.cuda) >= (13,):
        with contextlib.suppress(BadInput):  # an offline folder of wheels may lack the compiler
            return resolver.files([f"{part}=={torch.cuda}.*" for part in _COMPILER], ["nvidia-cuda-runtime"])
    return []


def _builder(hosts: list[Host], nodes: ProbedNodes, names: list[str], packaged: bool) -> Host:
    """Chooses the node that builds source packages into wheels.

    It must have the compilers. A node with GPUs is preferred, and then the one with the oldest glibc.
    """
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
    """Returns the platform that all nodes support: their architecture, and the oldest glibc and driver."""
    if len({node["arch"] for node in nodes.values()}) > 1:
        kinds = ", ".join(f"{name} is {node['arch']}" for name, node in nodes.items())
        raise BadInput(f"one environment cannot serve all nodes: {kinds}; give some a `python` of their own")
    return {
        "arch": next(iter(nodes.values()))["arch"],
        "glibc": min((node["glibc"] for node in nodes.values()), key=Version),
        "driver": min((node["driver"] for node in nodes.values() if node["driver"]), default=0),
    }


def _python(nodes: ProbedNodes, allowed: str, arch: str) -> Interpreter:
    """Chooses the newest allowed Python that all nodes have at the same path, or else one to download.

    Ray needs the same patch version on every node. On GPU nodes, Triton also needs Python's headers.
    """
    common = set.intersection(*(_pythons(node, bool(node["driver"])) for node in nodes.values()))
    usable = [(version, path) for version, path in common if version in SpecifierSet(allowed)]
    if usable:
        version, path = max(usable, key=lambda python: (Version(python[0]), python[1]))
        return {"version": version, "path": path}
    version, archive = interpreter(arch, allowed)
    console.say(f"The nodes have no Python {allowed} in common, so they get Python {version}")
    return {"version": version, "archive": archive}


def _for_gpus(name: str, driver: int, packages: list[str], capabilities: tuple[float, ...] = ()) -> list[str]:
    """Returns the requirements that the preset `name` adds for NVIDIA GPUs, which bring in vLLM.

    If the GPUs cannot run vLLM and the preset works without it, this warns and returns no requirements.
    """
    preset = presets.preset(name)
    problem = needs.why_unsupported(name, driver, capabilities, packages)
    if problem:
        raise BadInput(str(problem))
    if not driver or not preset.with_nvidia:
        return []

    problem = needs.without_vllm(driver, capabilities)
    if preset.needs_vllm or not problem:
        return preset.with_nvidia
    if not needs.names_vllm(packages):
        console.warn(f"{problem.cause}, so vLLM is left out and sampling will be slower; {problem.fix}")
    return []
