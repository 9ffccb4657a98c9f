"""Checks that the user's folder in cluster.storage belongs to the user, is writable, and is
shared by all nodes.
"""

import secrets
from collections.abc import Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ssh.fleet import each
from clusterctl.errors import problem_and_fix
from clusterctl.node.files import file_io
from clusterctl.node.runs import accounts


def shared(nodes: Nodes) -> Iterator[Finding]:
    """Checks that every node can write to cluster.storage, and that all nodes see the same folder there.

    Each node writes a test file with a new name, and then tries to read the first node's file.
    """
    storage = nodes.inventory.cluster.storage
    if not storage or not nodes.hosts:
        return

    reference = nodes.hosts[nodes.reference(nodes.hosts)]
    own_folder = reference.remote(accounts.own_folder)(storage)
    stem = f".clusterctl-probe-{secrets.token_hex(4)}"
    hosts = nodes.hosts.values()
    wrote, failures = each(hosts, lambda host: host.remote(accounts.probe)(own_folder, f"{stem}-{host.name}"))
    for name, error in failures.items():
        detail, fix = problem_and_fix(error)
        yield Finding("storage", name, "fail", detail, fix)

    first = nodes.reference(wrote)
    writers = [nodes.hosts[name] for name in wrote]
    seen, _ = each(writers, lambda host: b"".join(host.remote(file_io.read)(wrote[first])))
    each(writers, lambda host: host.remote(file_io.delete)(wrote[host.name]))

    for name in wrote:
        if seen.get(name):
            yield Finding("storage", name, "ok", f"{own_folder} is writable and shared")
        else:
            detail = f"its {storage} is not the same folder as {first}'s"
            fix = "mount the shared disk there, or remove cluster.storage"
            yield Finding("storage", name, "fail", detail, fix)
