"""Is `storage` writable, and one folder?"""

import secrets
from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site
from clusterctl.remote.fleet import each


def shared(site: Site) -> Iterator[Finding]:
    """Each node writes a file of a new name, and looks for the first writer's."""
    storage = site.inventory.cluster.storage
    if not storage:
        return
    stem = f"{storage}/.clusterctl-probe-{secrets.token_hex(4)}"
    wrote, failures = each(
        site.hosts.values(), lambda host: host.call("files.write", b"1", path=f"{stem}-{host.name}")
    )
    for name, error in failures.items():
        detail = f"cannot write in {storage}: {str(error).rpartition(': ')[2]}"
        yield Finding(
            "storage",
            name,
            "fail",
            detail,
            "make or mount it, writable for this user, or change cluster.storage",
        )
    first = min(wrote, key=lambda name: name != site.inventory.head, default="")
    writers = [site.hosts[name] for name in wrote]
    seen, _ = each(writers, lambda host: b"".join(host.stream("files.read", path=f"{stem}-{first}")))
    each(writers, lambda host: host.call("files.delete", path=f"{stem}-{host.name}"))
    for name in wrote:
        if seen.get(name):
            yield Finding("storage", name, "ok", f"{storage} is writable and shared")
        else:
            detail = f"its {storage} is not the same folder as {first}'s"
            yield Finding(
                "storage", name, "fail", detail, "mount the shared disk there, or remove cluster.storage"
            )
