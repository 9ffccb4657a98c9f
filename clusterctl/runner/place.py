"""Runs a command elsewhere than on the head: once, as a driver, or once for each rank.

Arguments: JSON with `count`, `bundle`, `labels` and `ranks`, then the command. Its output, its exit status
and its run folder come back as if it had run here. A command with the word {node_rank} is a launcher: it runs
once on each node, and starts that node's ranks itself.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl.runner import boards, mirror, protocol
from clusterctl.runner.seat import VISIBLE, Seat

ROOM_SECONDS = 600
HOSTFILE = ".hostfile"
RUNNERS_OWN = (protocol.CODE, protocol.LOG, protocol.STATE, protocol.ORDER_FILE, boards.TENSORBOARD)
LIVE_FILES = (protocol.METRICS, protocol.SAMPLES)
# What the runner and Ray's job supervisor set, beyond the job's own variables.
HANDED_ON = (protocol.START, "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_ADDRESS", "PYTHONUNBUFFERED")


def reserve(order: dict[str, Any], folder: Path) -> list[Any]:
    """A seat in each bundle. Ranks take all or none; a driver is a plain actor, so as not to trap its own."""
    bundle, seat = dict(order["bundle"]), ray.remote(Seat)
    options = {"num_cpus": bundle.pop("CPU", 0), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}
    if order["ranks"]:
        group = ray.util.placement_group([order["bundle"]] * order["count"], "PACK")
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(order["count"])]
        seats = [seat.options(**options, scheduling_strategy=where).remote() for where in strategies]
    else:
        labels = {"label_selector": order["labels"]} if order["labels"] else {}
        seats = [seat.options(**options, **labels).remote()]
    ready, deadline = [seat.locate.remote() for seat in seats], time.monotonic() + ROOM_SECONDS
    while ray.wait(ready, num_returns=len(ready), timeout=0.5)[1]:
        if (folder / protocol.STOP).exists():
            sys.exit(protocol.EXIT_STOPPED)
        if time.monotonic() > deadline:
            sys.exit(f"no node had room for {order['bundle']} in {ROOM_SECONDS} s; see `clusterctl status`")
    return seats


def rank_variables(places: list[dict[str, Any]]) -> list[dict[str, str]]:
    """What torchrun and DeepSpeed's launcher set. `places` is in order of rank, with each node's together."""
    nodes = list(dict.fromkeys(place["node"] for place in places))
    found = []
    for rank, place in enumerate(places):
        near = [index for index, other in enumerate(places) if other["node"] == place["node"]]
        numbers = {
            ("RANK", "ROLE_RANK"): rank,
            ("WORLD_SIZE", "ROLE_WORLD_SIZE"): len(places),
            ("LOCAL_RANK",): near.index(rank),
            ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"): len(near),
            ("GROUP_RANK", "NODE_RANK", "CROSS_RANK"): nodes.index(place["node"]),
            ("GROUP_WORLD_SIZE", "CROSS_SIZE"): len(nodes),
            ("MASTER_ADDR",): places[0]["ip"],
            ("MASTER_PORT",): places[0]["port"],
        }
        variables = {name: str(value) for names, value in numbers.items() for name in names}
        for kind, name in VISIBLE.items():  # each rank sees all of its node's, and picks by LOCAL_RANK
            if devices := [device for index in near for device in places[index]["devices"].get(kind, [])]:
                variables[name] = ",".join(dict.fromkeys(devices))
        found.append(variables)
    return found


def launcher_words(places: list[dict[str, Any]], folder: Path) -> dict[str, str]:
    """What DeepSpeed's launcher is told. Without SSH it never looks the hosts' names up."""
    held: dict[str, list[int]] = {}
    for place in places:
        held.setdefault(place["node"], []).extend(
            int(n) for kind in VISIBLE for n in place["devices"].get(kind, [])
        )
    hosts = {f"node{rank}": sorted(devices) for rank, devices in enumerate(held.values())}
    (folder / HOSTFILE).write_text("".join(f"{name} slots={ids[-1] + 1}\n" for name, ids in hosts.items()))
    devices = "@".join(f"{name}:{','.join(map(str, ids))}" for name, ids in hosts.items())
    return {"{devices}": devices, "{master}": places[0]["ip"]}


def watch(seats: list[Any], away: list[Any], folder: Path) -> int:
    """Relay output, and return the status. A failure ends it at once, unless all have been asked to end."""
    here, running, status = mirror.Folder(str(folder)), dict(enumerate(seats)), 0
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    passed_on = False
    while running and (passed_on or not status):
        news = ray.get([seat.poll.remote() for seat in running.values()])
        for rank, (output, code) in zip(list(running), news, strict=True):
            if code and len(seats) > 1:
                output += f"rank {rank} ended with status {code}\n".encode()
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            if code is not None:
                status = status or (128 - code if code < 0 else code)
                del running[rank]
        if terminated.is_set() and not passed_on:
            ray.get([seat.send.remote(signal.SIGTERM) for seat in seats])
            passed_on = True
        for there in away if (folder / protocol.STOP).exists() else ():
            mirror.copy(here, there, only=(protocol.STOP,))
        for there in away[:1]:
            mirror.copy(there, here, only=LIVE_FILES)
    return status


def run(order: dict[str, Any], command: list[str], folder: Path) -> int:
    seats = reserve(order, folder)
    places = ray.get([seat.locate.remote() for seat in seats])
    ranked = sorted(zip(places, seats, strict=True), key=lambda pair: (not pair[0]["head"], pair[0]["node"]))
    places, seats = [place for place, _ in ranked], [seat for _, seat in ranked]
    folders = mirror.on_nodes(folder, [place["node"] for place in places], elsewhere=True)
    here, away = mirror.Folder(str(folder)), [there for there in folders.values() if there]
    launcher = "{node_rank}" in command
    words = {"{port}": str(places[0]["port"])} | (launcher_words(places, folder) if launcher else {})
    for there in away:  # an attempt that was cut short may have left files there, to go on from
        there.delete(protocol.STOP)
        there.delete(protocol.ERROR)
        mirror.copy(here, there, skip=RUNNERS_OWN)
    ours = here.tree() if away else {}
    before = [{name: facts for name, facts in there.tree().items() if name in ours} for there in away]
    variables = rank_variables(places) if order["ranks"] else [{}]
    started = []
    for place, seat, own in zip(places, seats, variables, strict=True):
        root = (folders[place["node"]] or here).root
        if launcher:
            if own["LOCAL_RANK"] != "0":  # this seat only holds its device
                continue
            words |= {"{node_rank}": own["NODE_RANK"], "{hostfile}": f"{root}/{HOSTFILE}"}
        own |= {name: os.environ[name] for name in HANDED_ON if name in os.environ}
        ray.get(
            seat.start.remote([words.get(word, word) for word in command], own | {protocol.RUN_DIR: root})
        )
        started.append(seat)
    try:
        code = watch(started, away, folder)
    finally:
        ray.wait([seat.send.remote(signal.SIGKILL) for seat in seats], num_returns=len(seats), timeout=10)
    for there, sent in reversed(list(zip(away, before, strict=True))):  # rank 0 has the last word
        now = there.tree()
        mirror.copy(there, here, only=tuple(name for name in now if now[name] != sent.get(name)))
        for name in sent.keys() - now.keys():
            here.delete(name)
    for there in away:  # only now, since two may share a disk
        there.delete("")
    return code


def main() -> int:
    ray.init(log_to_driver=False, logging_level="error")
    try:
        return run(json.loads(sys.argv[1]), sys.argv[2:], Path(os.environ[protocol.RUN_DIR]))
    except ray.exceptions.RayError as error:
        print(f"lost a process on another node: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
