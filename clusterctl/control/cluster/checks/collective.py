"""Runs a real all-reduce over all nodes, and measures its speed."""

from collections.abc import Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runtimes import job_environment
from clusterctl.control.ssh.fleet import each
from clusterctl.control.ssh.host import Host
from clusterctl.node.checks import collective
from clusterctl.node.host import net

SIZES = {"nccl": 256 << 20, "gloo": 16 << 20}
FIX = 'mend the other findings first; for NCCL, NCCL_DEBUG = "INFO" under [env] makes it say more'


def all_reduce(nodes: Nodes, seconds: float) -> Iterator[Finding]:
    """Uses a rank on each GPU over NCCL, or without GPUs a rank on each node over Gloo."""
    names = [name for name in nodes.hosts if nodes.interface(name)]
    unbuilt = [name for name in names if name not in nodes.runtimes]
    if unbuilt:
        detail = "it has no environment to run in yet"
        yield Finding("collective", unbuilt[0], "fail", detail, "run `clusterctl up` first")
        return
    inventory = nodes.with_chosen_gpus()
    gpus = {name: len(nodes.gpus(name).selected) for name in names}
    backend = "nccl" if any(gpus.values()) else "gloo"
    owners = [name for name in names for _ in range(gpus[name] if backend == "nccl" else 1)]
    if not owners:
        return
    first = owners[0]
    world = len(owners)
    port = nodes.hosts[first].remote(net.free_port)()
    group = {"MASTER_ADDR": nodes.ips[first], "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}

    def run(host: Host) -> float:
        name = host.name
        runtime = nodes.runtimes[host.name]
        env = job_environment.variables(inventory, name, nodes.ips[name], nodes.interface_name(name))
        runtime = runtime | {"env": env | runtime["env"] | group}
        ranks = [rank for rank, owner in enumerate(owners) if owner == name]
        measure = host.remote(collective.all_reduce, wait=seconds + 30)
        return measure(runtime, ranks, backend, SIZES[backend], seconds)

    times, failures = each([nodes.hosts[name] for name in dict.fromkeys(owners)], run, width=world)
    for name, error in failures.items():
        yield Finding("collective", name, "fail", f"{backend}: {error}", FIX)
    if not failures:
        # What each link carries in a ring, which is the "bus bandwidth" of NCCL's own tests.
        rate = 8 * SIZES[backend] / max(times.values()) * 2 * (world - 1) / world
        detail = f"{backend} all-reduce over {world} ranks: {rate / 1e9:.2f} Gbit/s of bus bandwidth"
        yield Finding("collective", first, "ok", detail)
