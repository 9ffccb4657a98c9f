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
FIX = 'fix the other findings first; for more output from NCCL, set NCCL_DEBUG = "INFO" under [env]'


def all_reduce(nodes: Nodes, seconds: float) -> Iterator[Finding]:
    """Runs an all-reduce across the nodes, and yields its bandwidth or its failures.

    It uses NCCL with one rank for each GPU. In a cluster without GPUs, it uses Gloo with one rank for each
    node.
    """
    names = [name for name in nodes.hosts if nodes.interface(name)]
    unbuilt = [name for name in names if name not in nodes.runtimes]
    if unbuilt:
        detail = "its runtime is not built yet, so the all-reduce cannot run"
        yield Finding("collective", unbuilt[0], "fail", detail, "run `clusterctl up` first")
        return

    inventory = nodes.with_chosen_gpus()
    gpus = {name: len(nodes.gpus(name).selected) for name in names}
    backend = "nccl" if any(gpus.values()) else "gloo"
    node_of_rank = []
    for name in names:
        rank_count = gpus[name] if backend == "nccl" else 1
        node_of_rank += [name] * rank_count
    if not node_of_rank:
        return

    first = node_of_rank[0]
    world_size = len(node_of_rank)
    port = nodes.hosts[first].remote(net.free_port)()
    group = {"MASTER_ADDR": nodes.ips[first], "MASTER_PORT": str(port), "WORLD_SIZE": str(world_size)}

    def run(host: Host) -> float:
        """Runs one node's ranks of the all-reduce, and returns the time that it took in seconds."""
        name = host.name
        runtime = nodes.runtimes[host.name]
        env = job_environment.variables(inventory, name, nodes.ips[name], nodes.interface_name(name))
        runtime = runtime | {"env": env | runtime["env"] | group}
        ranks = [rank for rank, node in enumerate(node_of_rank) if node == name]
        measure = host.remote(collective.all_reduce, wait=seconds + 30)
        return measure(runtime, ranks, backend, SIZES[backend], seconds)

    times, failures = each([nodes.hosts[name] for name in dict.fromkeys(node_of_rank)], run, width=world_size)
    for name, error in failures.items():
        yield Finding("collective", name, "fail", f"{backend}: {error}", FIX)
    if not failures:
        # What each link carries in a ring, which is the "bus bandwidth" of NCCL's own tests.
        rate = 8 * SIZES[backend] / max(times.values()) * 2 * (world_size - 1) / world_size
        detail = f"{backend} all-reduce over {world_size} ranks: {rate / 1e9:.2f} Gbit/s of bus bandwidth"
        yield Finding("collective", first, "ok", detail)
