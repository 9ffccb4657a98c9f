"""A playbook's `copy` beside rsync to each node, on the same lab hosts in one run. See docs/benchmarks.md."""

import argparse
import os
import shutil
import statistics
import sys
import time
from dataclasses import dataclass

from tests.lab import Lab, why_not

HOSTS = 3
MIB = 1 << 20
TREES = {"large": (1, 512 * MIB), "small": (5000, 4096)}  # files, and the bytes of each
# The logins stay open, as ours do.
SSH_CONFIG = "ControlMaster auto\nControlPath /tmp/login-%C\nControlPersist 1h\n"
RSYNC = "printf '%s\\n' {nodes} | xargs -P 0 -I NODE rsync -a {options} {tree}/ NODE:copy/"


@dataclass
class Cost:
    seconds: float
    mebibytes: float  # that left the laptop


def fill(lab: Lab, tree: str) -> None:
    count, size = TREES[tree]
    for index in range(count):
        with lab.write(f"{tree}/{index // 100}/{index}", "").open("wb") as file:
            file.writelines(os.urandom(min(MIB, size - done)) for done in range(0, size, MIB))


def cost(lab: Lab, command: str) -> Cost:
    os.sync()  # so that no copy pays for the writes of the one before
    before = lab.laptop.sent("eth0")
    began = time.perf_counter()
    lab.laptop.sh(command)
    return Cost(time.perf_counter() - began, (lab.laptop.sent("eth0") - before) / MIB)


def compare(lab: Lab, tree: str, rounds: int) -> None:
    lab.write("book.toml", {"steps": [{"copy": tree, "to": "~/copy"}]})
    nodes = " ".join(lab.hosts)
    commands = {
        "clusterctl": f"{lab.control}/bin/clusterctl play book.toml",
        "rsync --fsync": RSYNC.format(nodes=nodes, options="--fsync", tree=tree),
        "rsync": RSYNC.format(nodes=nodes, options="", tree=tree),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(cost(lab, command))
            shutil.rmtree(lab.home / ".cache", ignore_errors=True)  # it holds the digests
            for node in lab.hosts.values():
                assert sum(file.is_file() for file in (node.home / "copy").rglob("*")) == TREES[tree][0]
                shutil.rmtree(node.home / "copy")
    seconds = {name: statistics.median(one.seconds for one in found) for name, found in costs.items()}
    for name, found in costs.items():
        ratio = "" if name == "clusterctl" else f"   ratio {seconds['clusterctl'] / seconds[name]:.2f}"
        print(f"  {name:<15}{seconds[name]:7.2f} s {found[0].mebibytes:7.0f} MiB sent{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TREES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--uplink", help="the laptop's rate, as tc writes it: 1gbit; default: no limit")
    options = parser.parse_args()
    reason = why_not() or (not shutil.which("rsync") and "the benchmark needs rsync")
    if reason:
        sys.exit(reason)
    with Lab(HOSTS, runtime=None) as lab:
        lab.laptop.write(".ssh/config", SSH_CONFIG)
        lab.run("exec", "--", "true")
        if options.uplink:
            limit = f"tc qdisc add dev eth0 root tbf rate {options.uplink} burst 1mb latency 20ms"
            lab.laptop.sh(limit, user="root")
        for tree in [options.only] if options.only else TREES:
            count, size = TREES[tree]
            print(f"{count:,} x {size:,} bytes, to {HOSTS} nodes", flush=True)
            fill(lab, tree)
            compare(lab, tree, options.rounds)


if __name__ == "__main__":
    main()
