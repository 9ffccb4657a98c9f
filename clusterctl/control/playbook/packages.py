"""Installs packages for playbook steps: Python packages into a user's own environment, and OS packages."""

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.runtimes import downloads, environment
from clusterctl.control.runtimes.resolver import Platform, Resolver
from clusterctl.control.ssh import commands
from clusterctl.control.ssh.fleet import WIDTH, Failures, each
from clusterctl.control.ssh.host import Host
from clusterctl.control.ssh.transfer import Turns
from clusterctl.errors import Error
from clusterctl.node.envs import environments
from clusterctl.node.records import InstallSet, NodePlatform, RuntimeSpec

_ABSENT = """
for name; do
  dpkg-query -W -f='${Status}' "$name" 2>/dev/null | grep -q 'ok installed' ||
    rpm -q --whatprovides "$name" >/dev/null 2>&1 || echo "$name"
done
"""
_INSTALL = """
if command -v apt-get >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive exec apt-get install -y -qq --no-remove -o DPkg::Lock::Timeout=300 "$@"
fi
for tool in dnf yum zypper; do command -v $tool >/dev/null && exec $tool install -y "$@"; done
echo "it has none of apt-get, dnf, yum and zypper"; exit 1
"""


def absent_from_system(host: Host, names: list[str]) -> list[str]:
    """Returns those of the named OS packages that are not installed on a node, according to dpkg or rpm."""
    return commands.run(host, ["sh", "-c", _ABSENT, "sh", *names], env={}, seconds=120).output.split()


def install_on_system(root: Host, names: list[str], env: dict[str, str], seconds: float) -> None:
    """Installs OS packages with the node's package manager. `root` is a connection that runs as root."""
    done = commands.run(root, ["sh", "-c", _INSTALL, "sh", *names], env=env, seconds=seconds)
    if done.status:
        raise Error(f"installing {', '.join(names)} failed:\n{done.tail()}")


def pip(
    inventory: Inventory, hosts: list[Host], wanted: list[str], python: str | None, check: bool
) -> tuple[dict[str, list[str]], Failures]:
    """Installs requirements into `python`, or else into each node's own runtime. With `check`, only looks.

    Returns the packages that each node lacked, and the errors by node.
    """
    nodes, failures = each(hosts, lambda host: _describe(inventory, host, python))
    lacking = {name: unmet(wanted, node) for name, node in nodes.items()}
    if check:
        return lacking, failures

    # Nodes with the same platform and Python path can share one resolution.
    groups: dict[tuple[Platform, str], list[Host]] = {}
    for host in hosts:
        if lacking.get(host.name):
            interpreter = nodes[host.name]["pythons"][0]
            platform = Platform.of(nodes[host.name], interpreter["version"])
            groups.setdefault((platform, interpreter["path"]), []).append(host)

    for (platform, path), group in groups.items():
        turns = Turns(group, path)
        resolver = Resolver(platform)
        kept = [set(_installed(nodes[host.name])) - set(lacking[host.name]) for host in group]
        # First assume that what is installed will do, which saves fetching torch. If that fails, fetch all.
        first_failures = _add(inventory, turns.first, resolver, path, wanted, set.intersection(*kept))
        to_retry = [host for host in turns.first if host.name in first_failures]
        failures |= turns.shared(_add(inventory, to_retry, resolver, path, wanted, set()))
    return lacking, failures


def _describe(inventory: Inventory, host: Host, python: str | None) -> NodePlatform:
    """Returns a node's platform, and the packages in the Python environment that a `pip` step targets."""
    runtime: RuntimeSpec | None
    if python:
        runtime = {"python": python, "activate": None, "env": {}}
    else:
        runtime = environment.users_runtime(inventory, host.name)
    if not runtime:
        raise Error("its runtime is built from a lock; list the packages in [runtime] packages instead")
    if runtime.get("container"):
        raise Error("its runtime is a container; add the packages to the image instead")

    gpus = environment.detect_gpus(inventory, host)
    if gpus.refusal:
        raise Error(str(gpus.refusal))

    node = host.remote(environments.describe)(runtime, with_gpus=False)
    return node | {"driver": gpus.driver, "capabilities": gpus.capabilities}


def _add(
    inventory: Inventory, hosts: list[Host], resolver: Resolver, path: str, wanted: list[str], kept: set[str]
) -> Failures:
    """Resolves requirements, and installs them into the Python at `path` on each host.

    The packages in `kept` are assumed to be installed already, and are not downloaded. Returns the errors by
    node.
    """
    if not hosts:
        return {}
    files = downloads.with_checksums(resolver.files(wanted, without=kept))
    lock = InstallSet(python={"path": path}, uv=downloads.uv_for(resolver), wheels=[])
    wheels = []
    for file in files:
        if file["name"].endswith(".whl"):
            wheels.append(file)
        else:
            wheels.append(downloads.wheel_from_source(inventory, hosts[0], resolver, lock, file))
    lock["wheels"] = wheels

    folders = {host.name: environment.folder(inventory, host) for host in hosts}
    stores = Turns(hosts, folders)
    failures = stores.shared(downloads.deliver(inventory, stores.first, environments.files_of(lock)))
    names = [line.partition("@")[0] for line in wanted]  # what a URL names is in the store by now

    def add(host: Host) -> None:
        list(host.remote(environments.add)(folders[host.name], lock, names))

    # Nodes that share a store of package files must install one at a time.
    width = WIDTH if len(stores.first) == len(hosts) else 1
    supplied = [host for host in hosts if host.name not in failures]
    _, install_failures = each(supplied, add, width)
    return failures | install_failures


def _installed(node: NodePlatform) -> dict[str, tuple[str, list[str]]]:
    """Returns the version and the requirements of each package on a node, by normalized package name."""
    return {canonicalize_name(name): found for name, found in node["installed"].items()}


def unmet(wanted: list[str], node: NodePlatform) -> list[str]:
    """Returns the packages, among `wanted` and their dependencies, that a node lacks in the right version."""
    installed = _installed(node)
    version = node["pythons"][0]["version"]
    markers = {
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": node["arch"],
    }

    lacking = set()
    seen = set()
    queue = [(line, "") for line in wanted]  # each requirement, with the extra for which it is evaluated
    while queue:
        line, extra = queue.pop()
        if (line, extra) in seen:
            continue
        seen.add((line, extra))

        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # old metadata, which installers skip too
            continue
        if requirement.marker and not requirement.marker.evaluate(markers | {"extra": extra}):
            continue

        name = canonicalize_name(requirement.name)
        if name not in installed:
            lacking.add(str(name))
            continue
        installed_version, dependencies = installed[name]
        if not requirement.specifier.contains(installed_version, prereleases=True):
            lacking.add(str(name))
            continue

        for dependency in dependencies:
            queue += [(dependency, wanted_extra) for wanted_extra in ["", *requirement.extras]]
    return sorted(lacking)
