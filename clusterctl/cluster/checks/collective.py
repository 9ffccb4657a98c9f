"""Does a real all-reduce over all nodes end, and how fast is it?"""

from collections.abc import Iterator

from clusterctl.cluster import spec
from clusterctl.cluster.checks import Finding
from clusterctl.cluster.checks.accelerators import indices
from clusterctl.cluster.site import Site
from clusterctl.remote.fleet import each
from clusterctl.remote.host import Host

SIZES = {"nccl": 256 << 20, "gloo": 16 << 20}
FIX = 'mend the other findings first; for NCCL, NCCL_DEBUG = "INFO" under [env] makes it say more'


def all_reduce(site: Site, seconds: float) -> Iterator[Finding]:
    """A rank on each GPU over NCCL, or without GPUs a rank on each node over Gloo."""
    names = [name for name in site.hosts if site.interface(name)]
    if unbuilt := [name for name in names if name not in site.runtimes]:
        yield Finding(
            "collective",
            unbuilt[0],
            "fail",
            "it has no environment to run in yet",
            "run `clusterctl up` first",
        )
        return
    gpus = {
        name: len(indices(site.inventory.nodes[name].gpus, len(site.facts[name]["gpus"]))) for name in names
    }
    backend = "nccl" if any(gpus.values()) else "gloo"
    owners = [name for name in names for _ in range(gpus[name] if backend == "nccl" else 1)]
    if not owners:
        return
    first, world = owners[0], len(owners)
    port = site.hosts[first].call("net.free_port")
    group = {"MASTER_ADDR": site.ips[first], "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}

    def run(host: Host) -> float:
        name, runtime = host.name, site.runtimes[host.name]
        env = spec.variables(site.inventory, name, site.ips[name], (site.interface(name) or {})["name"])
        return host.call(
            "collective.all_reduce",
            wait=seconds + 30,
            runtime=runtime | {"env": env | runtime["env"] | group},
            ranks=[rank for rank, owner in enumerate(owners) if owner == name],
            backend=backend,
            size=SIZES[backend],
            seconds=seconds,
        )

    times, failures = each([site.hosts[name] for name in dict.fromkeys(owners)], run, width=world)
    for name, error in failures.items():
        yield Finding("collective", name, "fail", f"{backend}: {error}", FIX)
    if not failures:
        # What each link carries in a ring, which is the "bus bandwidth" of NCCL's own tests.
        rate = 8 * SIZES[backend] / max(times.values()) * 2 * (world - 1) / world
        detail = f"{backend} all-reduce over {world} ranks: {rate / 1e9:.2f} Gbit/s of bus bandwidth"
        yield Finding("collective", first, "ok", detail)
