"""Checks that `storage` is writable, and is the same folder on every node."""

import secrets
from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.nodes import Nodes
from clusterctl.node import files
from clusterctl.remote.fleet import each


def shared(site: Nodes) -> Iterator[Finding]:
    """Each node writes a file of a new name, and looks for the first writer's."""
    storage = site.inventory.cluster.storage
    if not storage:
        return
    stem = f"{storage}/.clusterctl-probe-{secrets.token_hex(4)}"
    hosts = site.hosts.values()
    wrote, failures = each(hosts, lambda host: host.remote(files.write)(f"{stem}-{host.name}", b"1"))
    for name, error in failures.items():
        detail = f"cannot write in {storage}: {str(error).rpartition(': ')[2]}"
        fix = "make or mount it, writable for this user, or change cluster.storage"
        yield Finding("storage", name, "fail", detail, fix)
    first = site.reference(wrote)
    writers = [site.hosts[name] for name in wrote]
    seen, _ = each(writers, lambda host: b"".join(host.remote(files.read)(f"{stem}-{first}")))
    each(writers, lambda host: host.remote(files.delete)(f"{stem}-{host.name}"))
    for name in wrote:
        if seen.get(name):
            yield Finding("storage", name, "ok", f"{storage} is writable and shared")
        else:
            detail = f"its {storage} is not the same folder as {first}'s"
            fix = "mount the shared disk there, or remove cluster.storage"
            yield Finding("storage", name, "fail", detail, fix)
