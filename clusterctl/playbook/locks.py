"""Decides once what every node installs. A lock is a JSON object, and each environment keeps its own:

name, wish            the environment's folder, and a digest of what the inventory asked for
arch, glibc, driver   the least that a node must have
python                its `version`, and a `path` that all nodes have or an `archive` to send
uv, wheels            files, each with its checksum
"""

import contextlib
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from clusterctl import console
from clusterctl.config.inventory import Inventory
from clusterctl.errors import BadInput, Error
from clusterctl.playbook import depot, presets, resolver
from clusterctl.playbook.resolver import File, Platform, Resolver
from clusterctl.remote.host import Host

Lock = dict[str, Any]
Nodes = dict[str, dict[str, Any]]  # by name, as node/envs.py describes them


def fits(lock: Lock, node: dict[str, Any]) -> bool:
    python = lock["python"]
    return (
        node["arch"] == lock["arch"]
        and Version(node["glibc"]) >= Version(lock["glibc"])
        and (not node["driver"] or 0 < lock["driver"] <= node["driver"])
        and ("archive" in python or (python["version"], python["path"]) in _pythons(node, headers=False))
    )


def _pythons(node: dict[str, Any], headers: bool) -> set[tuple[str, str]]:
    return {(found["version"], found["path"]) for found in node["pythons"] if found["headers"] or not headers}


def make(inventory: Inventory, hosts: list[Host], nodes: Nodes) -> Lock:
    name = inventory.runtime.preset or "builtin"
    preset, least = presets.preset(name), least_of(nodes)
    python = _python(nodes, preset.pythons, least)
    console.say(f"Resolving the runtime {name} for Python {python['version']} on {least['arch']}")
    uv = Resolver(Platform(python=python["version"], **least))
    packages = [
        inventory.local_file(line).as_uri() if presets.is_file(line) else line
        for line in inventory.runtime.packages
    ]
    wanted = [*preset.everywhere, *_for_gpus(name, least["driver"], packages), *packages]
    files = depot.summed(_with_pip(uv, uv.files(wanted, without=[] if least["driver"] else ["flash-attn"])))
    if not least["driver"] and any(file["name"].startswith("nvidia_cublas") for file in files):
        console.warn("no CPU build of torch could be had, so the nodes get one for CUDA, of several GB")
    wheels = [file for file in files if file["name"].endswith(".whl")]
    lock = least | {
        "wish": presets.wish(inventory),
        "python": python,
        "uv": depot.uv_for(uv),
        "wheels": wheels,
    }
    builder = max(hosts, key=lambda host: (bool(nodes[host.name]["driver"]), _older(nodes[host.name])))
    wheels += [depot.built(inventory, builder, uv, lock, file) for file in files if file not in wheels]
    content = [lock["wish"], python["version"], python.get("path"), [wheel["sha256"] for wheel in wheels]]
    return lock | {"name": f"{name}-{presets.digest(content)}"}


def _with_pip(uv: Resolver, files: list[File]) -> list[File]:
    """Ray installs a job's `pip` list with it. A folder of wheels that lacks it serves all the same."""
    if not any(file["name"].startswith("pip-") for file in files):
        with contextlib.suppress(BadInput):
            return files + uv.files(["pip"])
    return files


def _older(node: dict[str, Any]) -> int:
    """What is compiled against an older glibc runs with a newer one."""
    return -Version(node["glibc"]).minor


def least_of(nodes: Nodes) -> dict[str, Any]:
    if len({node["arch"] for node in nodes.values()}) > 1:
        kinds = ", ".join(f"{name} is {node['arch']}" for name, node in nodes.items())
        raise BadInput(f"one environment cannot serve all nodes: {kinds}; give some a `python` of their own")
    return {
        "arch": next(iter(nodes.values()))["arch"],
        "glibc": min((node["glibc"] for node in nodes.values()), key=Version),
        "driver": min((node["driver"] for node in nodes.values() if node["driver"]), default=0),
    }


def _python(nodes: Nodes, allowed: str, least: dict[str, Any]) -> dict[str, Any]:
    """Ray wants the same patch version everywhere, and Triton compiles against Python's headers."""
    common = set.intersection(*(_pythons(node, bool(node["driver"])) for node in nodes.values()))
    if usable := [(version, path) for version, path in common if version in SpecifierSet(allowed)]:
        version, path = max(usable, key=lambda python: (Version(python[0]), python[1]))
        return {"version": version, "path": path}
    version, archive = resolver.interpreter(least["arch"], allowed)
    console.say(f"The nodes have no Python {allowed} in common, so they get Python {version}")
    try:
        return {"version": version, "archive": depot.summed([archive])[0]}
    except Error as error:
        raise Error(f"{error}. UV_PYTHON_INSTALL_MIRROR may name a mirror or a folder of Pythons") from None


def _for_gpus(name: str, driver: int, packages: list[str]) -> list[str]:
    preset = presets.preset(name)
    if not driver or not preset.with_nvidia:
        return []
    if driver >= presets.VLLM_DRIVER:
        return preset.with_nvidia
    if any("vllm" in line for line in packages):
        return preset.with_nvidia if preset.needs_vllm else []
    cause = f"vLLM's wheels need NVIDIA's driver {presets.VLLM_DRIVER} or later, and a node has {driver}"
    fix = "Upgrade the driver, or add a CUDA 12 wheel of vLLM to runtime.packages"
    if preset.needs_vllm:
        raise BadInput(f"the preset {name} needs vLLM, but {cause}. {fix}")
    console.warn(f"{cause}, so it is left out and sampling will be slower. {fix}")
    return []
