"""clusterctl beside `ray up` and `ray start`, on the same lab hosts in one run. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tests.lab import Lab, why_not
from tests.lab.machine import until

SIZES = "--num-cpus=2 --object-store-memory=209715200"  # as in the lab's inventory
DELAY = Path(__file__).with_name("delay.py")
Times = dict[str, float]


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median(action: Callable[[], object], times: int = 3) -> float:
    return statistics.median(timed(action) for _ in range(times))


def prepare(lab: Lab, delay: int) -> None:
    """Stock Ray on every PATH. It is spared the metadata probes, which would only slow it."""
    quiet = "RAY_AUTH_MODE=disabled RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off"
    quiet += " RAY_UP_enable_autoscaler_v2=0"  # without it, `ray up` never starts the last worker
    for machine in [lab.laptop, *lab.hosts.values()]:
        machine.install("ray", f'#!/bin/sh\n{quiet} exec {lab.runtime}/bin/ray "$@"\n')
        machine.write("ray_bootstrap_config.yaml", "{}")
    if delay:
        lab.laptop.write(".ssh/config", f"ProxyCommand python3 -IS {DELAY} %h %p {delay}\n")
    lab["n1"].sh("ray --version")  # warms the disk cache for all alike


def await_alive(lab: Lab, count: int) -> None:
    def alive() -> int:
        time.sleep(0.1)
        return lab["n1"].sh("curl -s 127.0.0.1:8265/api/v0/nodes", check=False).stdout.count('"ALIVE"')

    until(lambda: alive() >= count, 120, "every node is alive")


def reboot(lab: Lab) -> None:
    for machine in [lab.laptop, *lab.hosts.values()]:
        machine.power_off()
        machine.power_on()


def ours(lab: Lab, daily: bool) -> Times:
    times = {"up": timed(lambda: lab.run("up"))}
    if daily:
        time.sleep(3)
        lab.write("job.toml", {"engine": "command", "command": "true"})
        times["job"] = median(lambda: lab.run("submit", "job.toml"))
        times["up again"] = median(lambda: lab.run("up"))
        times["status"] = median(lambda: lab.run("status"))
    return times | {"down": timed(lambda: lab.run("down"))}


def by_hand(lab: Lab) -> Times:
    head, *workers = lab.hosts.values()

    def start(nodes: list, role: str, count: int) -> None:
        for node in nodes:
            lab.laptop.sh(
                f"ssh {node.name} 'ray start {role} --node-ip-address={node.ip} {SIZES} >/dev/null 2>&1'"
            )
        await_alive(lab, count)

    alone = timed(lambda: start([head], "--head", 1))
    rest = timed(lambda: start(workers, f"--address={head.ip}:6379", len(lab.hosts)))
    return {"head alone": alone, "up": alone + rest}


def launcher(lab: Lab, daily: bool) -> Times:
    head, *workers = (node.ssh_ip for node in lab.hosts.values())
    config = {
        "cluster_name": "bench",
        "provider": {"type": "local", "head_ip": head, "worker_ips": workers},
        "auth": {"ssh_user": "ada", "ssh_private_key": "~/.ssh/id_ed25519"},
        "min_workers": len(workers),
        "max_workers": len(workers),
        "setup_commands": [],
        "head_start_ray_commands": [
            "ray start --head --dashboard-host=0.0.0.0 "
            f"--autoscaling-config=~/ray_bootstrap_config.yaml {SIZES}"
        ],
        "worker_start_ray_commands": [f"ray start --address=$RAY_HEAD_IP:6379 {SIZES}"],
    }
    lab.write("cluster.yaml", json.dumps(config))
    laptop = lab.laptop
    times = {
        "up": timed(
            lambda: (laptop.sh("ray up -y cluster.yaml >up.log 2>&1"), await_alive(lab, len(lab.hosts)))
        )
    }
    if daily:
        time.sleep(3)
        times["job"] = median(lambda: laptop.sh(f"ray job submit --address http://{head}:8265 -- true"))
        times["status"] = median(lambda: laptop.sh(f"ray status --address {head}:6379"))
    return times | {"down": timed(lambda: laptop.sh("ray down -y cluster.yaml >down.log 2>&1"))}


def row(what: str, mine: float, peer: str, theirs: float) -> None:
    print(f"  {what:<10}{mine:7.2f} s   {peer:<22}{theirs:7.2f} s   ratio {mine / theirs:.2f}", flush=True)


def compare(hosts: int, delay: int) -> None:
    print(f"{hosts} hosts" + (f", {delay} ms to the laptop and back" if delay else ""), flush=True)
    daily = hosts == 4 and not delay
    with Lab(hosts) as lab:
        prepare(lab, delay)
        mine = ours(lab, daily)
        reboot(lab)
        hand = by_hand(lab)
        row("up", mine["up"], "ray start, by hand", hand["up"])
        row("up", mine["up"], "the head alone", hand["head alone"])
        reboot(lab)
        try:
            theirs = launcher(lab, daily)
        except AssertionError as error:  # it sometimes never starts some workers
            return print(f"  ray up: {error}; our down took {mine['down']:.2f} s")
    row("up", mine["up"], "ray up", theirs["up"])
    row("down", mine["down"], "ray down", theirs["down"])
    if daily:
        row("job", mine["job"], "ray job submit", theirs["job"])
        row("up again", mine["up again"], "ray status", theirs["status"])
        row("status", mine["status"], "ray status", theirs["status"])


def checks() -> None:
    wall = "table ip wall { chain i { type filter hook input priority 0; iifname ib0 drop; }; }"
    for hosts in (4, 16, 64):
        with Lab(hosts) as lab:
            # The head's port is taken, so `up` ends when it has logged in and run its quick checks.
            lab["n1"].sh("setsid -f python3 -m http.server 7000 >/dev/null 2>&1")
            lab.inventory(cluster={"port": 7000})
            print(f"{hosts} hosts: the quick checks {_cost(lab, 'up')}", flush=True)
            lab.run("down")
            print(f"  doctor {_cost(lab, 'doctor')}", flush=True)
            if hosts == 4:
                lab["n3"].sh("nft -f -", user="root", input=wall)
                print(f"  doctor, with a firewall that drops packets {_cost(lab, 'doctor')}", flush=True)
    with Lab(0) as lab:
        bare = median(lambda: lab.laptop.sh(f"{sys.executable} -c 'import click'"), 15)
        row(
            "--help",
            median(lambda: lab.laptop.sh(f"{sys.prefix}/bin/clusterctl --help"), 15),
            "python, click",
            bare,
        )


def _cost(lab: Lab, verb: str) -> str:
    began = time.perf_counter()
    process = subprocess.Popen(lab.argv(verb), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = os.wait4(process.pid, 0)[2].ru_maxrss
    return f"{time.perf_counter() - began:.1f} s, {peak / 1024:.0f} MiB on the laptop"


PARTS = {
    "4": lambda: compare(4, 0),
    "delay": lambda: compare(4, 50),
    "16": lambda: compare(16, 0),
    "checks": checks,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    chosen = parser.parse_args().parts or list(PARTS)
    reason = why_not()
    if reason:
        sys.exit(reason)
    for part in chosen:
        PARTS[part]()
