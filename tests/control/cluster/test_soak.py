"""Seeded random faults. After each the cluster is whole again, by itself or after one `up`."""

import os
import random
import signal
import time

import pytest

from tests.lab.machine import until

SEED = int(os.environ.get("SOAK_SEED", "5"))
WALL = "table ip wall { chain i { type filter hook input priority 0; iifname ib0 drop; }; }"


def kill(node, mark):
    node.sh(f"kill -KILL {next(pid for pid, command in node.processes().items() if mark in command)}")


def raylet(lab, node, rng):
    old = next(pid for pid, command in node.processes().items() if "raylet/raylet " in command)
    node.sh(f"kill -KILL {old}")
    until(
        lambda: any("raylet/raylet " in c and pid != old for pid, c in node.processes().items()),
        180,
        "a new raylet",
    )
    return "by itself"


def head(lab, node, rng):
    kill(lab["n1"], "gcs_server --")
    return "by itself"


def supervisor(lab, node, rng):
    kill(node, ".supervisor")


def command(lab, node, rng):
    verb = rng.choice(["up", "down"])
    if verb == "up":
        lab.run("down")
    process = lab.start(verb)
    time.sleep(rng.uniform(0.3, 3 if verb == "up" else 1))
    lab.interrupt(process, rng.choice([signal.SIGINT, signal.SIGKILL]))


def reboot(lab, node, rng):
    node.power_off()
    node.power_on()


def partition(lab, node, rng):
    node.sh("nft -f -", user="root", input=WALL)
    time.sleep(rng.choice([2, 5, 10, 75]))  # the longest outlasts Ray's patience
    node.sh("nft delete table ip wall", user="root")
    return "by itself"


FAULTS = [raylet, head, supervisor, command, reboot, partition]


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_the_cluster_survives(make_lab, rounds=20):
    rng, lab = random.Random(SEED), make_lab(3)
    everywhere = (
        "import ray; ray.init(); ray.get([ray.remote(resources={'node:' + ip: 0.1})(lambda: "
        "1).remote() for ip in %r], timeout=60)"
    )
    lab.write(
        "job.toml",
        {"engine": "command", "command": f'python -c "{everywhere % [n.ip for n in lab.hosts.values()]}"'},
    )
    lab.run("up")
    for number in range(rounds):
        fault, node = rng.choice(FAULTS), rng.choice(list(lab.hosts.values()))
        began = time.monotonic()
        if fault(lab, node, rng):
            until(lambda: time.sleep(1) or lab.run("status", code=None).returncode == 0, 240, fault.__name__)
        else:
            lab.run("up")
        print(
            f"{number + 1}: {fault.__name__} on {node.name}: whole after {time.monotonic() - began:.0f} s",
            flush=True,
        )
    lab.run("up")
    lab.run("submit", "job.toml")
    lab.run("down")
    assert [node.leftovers() for node in lab.hosts.values()] == [{}] * len(lab.hosts)
