"""Installs Python packages into a user's own environment, and system packages."""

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
    return commands.run(host, ["sh", "-c", _ABSENT, "sh", *names], env={}, seconds=120).output.split()


def install_on_system(root: Host, names: list[str], env: dict[str, str], seconds: float) -> None:
    done = commands.run(root, ["sh", "-c", _INSTALL, "sh", *names], env=env, seconds=seconds)
    if done.status:
        raise Error(f"installing {', '.join(names)} failed:\n{done.tail()}")


def pip(
    inventory: Inventory, hosts: list[Host], wanted: list[str], python: str | None, check: bool
) -> tuple[dict[str, list[str]], Failures]:
    """Installs the `wanted` requirements. Returns the packages that each node lacked."""

    def describe(host: Host) -> NodePlatform:
        own: RuntimeSpec = {"python": python, "activate": None, "env": {}}
        inside = own if python else environment.existing(inventory, host.name)
        if not inside:
            raise Error("its runtime is built from a lock; list the packages in [runtime] packages instead")
        if inside.get("container"):
            raise Error("its runtime is a container; add the packages to the image instead")
        gpus = environment.detect_gpus(inventory, host)
        if gpus.refusal:
            raise Error(str(gpus.refusal))
        node = host.remote(environments.describe)(inside, with_gpus=False)
        return node | {"driver": gpus.driver, "capabilities": gpus.capabilities}

    nodes, failures = each(hosts, describe)
    lacking = {name: unmet(wanted, node) for name, node in nodes.items()}
    alike: dict[tuple[Platform, str], list[Host]] = {}
    for host in [] if check else [host for host in hosts if lacking.get(host.name)]:
        found = nodes[host.name]["pythons"][0]
        alike.setdefault((Platform.of(nodes[host.name], found["version"]), found["path"]), []).append(host)
    for (platform, path), group in alike.items():
        turns = Turns(group, path)
        resolver = Resolver(platform)
        kept = [set(_installed(nodes[host.name])) - set(lacking[host.name]) for host in group]
        # First assume that what is installed will do, which saves fetching torch. If that fails, fetch all.
        failing = _add(inventory, turns.first, resolver, path, wanted, set.intersection(*kept))
        again = [host for host in turns.first if host.name in failing]
        failures |= turns.shared(_add(inventory, again, resolver, path, wanted, set()))
    return lacking, failures


def _add(
    inventory: Inventory, hosts: list[Host], resolver: Resolver, path: str, wanted: list[str], kept: set[str]
) -> Failures:
    if not hosts:
        return {}
    files = downloads.summed(resolver.files(wanted, without=kept))
    lock = InstallSet(python={"path": path}, uv=downloads.uv_for(resolver), wheels=[])
    lock["wheels"] = [
        file if file["name"].endswith(".whl") else downloads.built(inventory, hosts[0], resolver, lock, file)
        for file in files
    ]
    folders = {host.name: environment.folder(inventory, host) for host in hosts}
    stores = Turns(hosts, folders)
    failures = stores.shared(downloads.deliver(inventory, stores.first, environments.files_of(lock)))
    names = [line.partition("@")[0] for line in wanted]  # what a URL names is in the store by now

    def add(host: Host) -> None:
        list(host.remote(environments.add)(folders[host.name], lock, names))

    width = WIDTH if len(stores.first) == len(hosts) else 1  # a store serves one node at a time
    return failures | each([host for host in hosts if host.name not in failures], add, width)[1]


def _installed(node: NodePlatform) -> dict[str, tuple[str, list[str]]]:
    return {canonicalize_name(name): found for name, found in node["installed"].items()}


def unmet(wanted: list[str], node: NodePlatform) -> list[str]:
    """Returns the packages that are absent or of a wrong version, among `wanted` and all they need."""
    installed = _installed(node)
    version = node["pythons"][0]["version"]
    markers = {"python_full_version": version, "python_version": version.rpartition(".")[0]}
    markers |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": node["arch"]}
    lacking = set()
    seen = set()
    queue = [(line, "") for line in wanted]
    while queue:
        line, extra = entry = queue.pop()
        if entry in seen:
            continue
        seen.add(entry)
        try:
            need = Requirement(line)
        except InvalidRequirement:  # old metadata, which installers pass over too
            continue
        name = canonicalize_name(need.name)
        if need.marker and not need.marker.evaluate(markers | {"extra": extra}):
            continue
        if name in installed and need.specifier.contains(installed[name][0], prereleases=True):
            queue += [(line, extra) for line in installed[name][1] for extra in ["", *need.extras]]
        else:
            lacking.add(str(name))
    return sorted(lacking)
