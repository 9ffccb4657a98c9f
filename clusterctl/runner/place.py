"""Runs a command on the nodes that have its resources: once, as a driver, or once for each rank.

The arguments are a PlacementSpec as JSON, then the command. Its output, its exit status and its run folder
come back as if it had run on the head. A command with the word {node_rank} is a launcher: it runs once on
each node, and starts that node's ranks itself.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from clusterctl.runfolder import loopback, protocol
from clusterctl.runfolder.spec import STACKS, PlacementSpec
from clusterctl.runner import mirror, one_node
from clusterctl.runner.command_actor import KILL_SECONDS, VISIBLE, ActorLocation, CommandActor
from clusterctl.runner.mirror import LocalFolder, RemoteFolder, remote
from clusterctl.runner.nodes import lost
from clusterctl.runner.trackers import TENSORBOARD

ROOM_SECONDS = 600
HOSTFILE = ".hostfile"
NOT_SENT: tuple[str, ...] = (protocol.CODE, protocol.LOG, protocol.STATE, protocol.ATTEMPTS, protocol.RANKS)
NOT_SENT += (TENSORBOARD, STACKS)
RUNNERS_OWN = (protocol.CODE, protocol.LOG, protocol.JOB, protocol.ATTEMPTS)
LIVE_FILES = (protocol.METRICS, protocol.SAMPLES)
# The variables that the runner and Ray's job supervisor set, beyond the job's own.
HANDED_ON = (protocol.START, "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_ADDRESS", "PYTHONUNBUFFERED")


def reserve(order: PlacementSpec, folder: Path) -> list[Any]:
    """Returns a CommandActor in each bundle.

    Ranks share a placement group, so that all start or none. A driver has none, since its own actors and
    tasks would be confined to it.
    """
    bundle, actor_class = dict(order["bundle"]), ray.remote(CommandActor)
    options = {"num_cpus": bundle.pop("CPU", 0), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}
    if order["ranks"]:
        group = ray.util.placement_group([order["bundle"]] * order["count"], "PACK")
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(order["count"])]
        actors = [actor_class.options(**options, scheduling_strategy=where).remote() for where in strategies]
    else:
        labels = {"label_selector": order["labels"]} if order["labels"] else {}
        actors = [actor_class.options(**options, **labels).remote()]
    ready = [remote(actor, CommandActor.locate)() for actor in actors]
    deadline = time.monotonic() + ROOM_SECONDS
    while ray.wait(ready, num_returns=len(ready), timeout=0.5)[1]:
        if (folder / protocol.STOP).exists():
            sys.exit(protocol.EXIT_STOPPED)
        if time.monotonic() > deadline:
            sys.exit(f"no node had room for {order['bundle']} in {ROOM_SECONDS} s; see `clusterctl status`")
    return actors


def rank_variables(places: list[ActorLocation]) -> list[dict[str, str]]:
    """Returns the variables that torchrun and DeepSpeed set. `places` is by rank, and grouped by node."""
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


def launcher_words(places: list[ActorLocation], folder: Path) -> dict[str, str]:
    """Write DeepSpeed's hostfile and return its launcher's arguments. Without SSH, any host names do."""
    held: dict[str, list[int]] = {}
    for place in places:
        indices = [int(index) for kind in VISIBLE for index in place["devices"].get(kind, [])]
        held.setdefault(place["node"], []).extend(indices)
    hosts = {f"node{rank}": sorted(devices) for rank, devices in enumerate(held.values())}
    (folder / HOSTFILE).write_text("".join(f"{name} slots={ids[-1] + 1}\n" for name, ids in hosts.items()))
    devices = "@".join(f"{name}:{','.join(map(str, ids))}" for name, ids in hosts.items())
    return {"{devices}": devices, "{master}": places[0]["ip"]}


def watch(seats: list[Any], away: list[Any], folder: Path, rank_0_away: bool = True) -> int:
    """Relay the output of the actors `seats`, and return the exit status. `away` has the folder's copies.

    A rank's failure ends the wait at once, unless all ranks have been asked to end.
    """
    here, running, status = LocalFolder(str(folder)), dict(enumerate(seats)), 0
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    passed_on = False
    while running and (passed_on or not status):
        news = ray.get([remote(actor, CommandActor.poll)() for actor in running.values()])
        for rank, (output, code) in zip(list(running), news, strict=True):
            if code and len(seats) > 1:
                output += f"rank {rank} ended with status {code}\n".encode()
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            if code is not None:
                status = status or (128 - code if code < 0 else code)
                del running[rank]
        if terminated.is_set() and not passed_on:
            ray.get([remote(actor, CommandActor.send)(signal.SIGTERM) for actor in seats])
            passed_on = True
        for there in away if (folder / protocol.STOP).exists() else ():
            mirror.copy(here, there, only=(protocol.STOP,))
        if away and rank_0_away:
            mirror.copy(away[0], here, only=LIVE_FILES)
    return status


@contextlib.contextmanager
def _mirrored(here: LocalFolder, away: list[RemoteFolder], nodes: list[str]) -> Iterator[None]:
    """Send the run folder to its copies, and bring their changes back after the block. `nodes` is by rank.

    Of the files with one name, the lowest rank's keeps it, and the others go below `ranks/RANK`.
    """
    for there in away:  # an attempt that was cut short may have left files there, to go on from
        there.delete(protocol.STOP)
        there.delete(protocol.ERROR)
        mirror.copy(here, there, skip=NOT_SENT)
    at_start = here.tree() if away else {}
    trees = [{name: facts for name, facts in there.tree().items() if name in at_start} for there in away]
    yield
    for there, sent in zip(away, trees, strict=True):
        rank = nodes.index(there.node)
        ours, theirs = here.tree(), there.tree()
        changed = [name for name in theirs if theirs[name] not in (sent.get(name), ours.get(name))]
        used = {name for name in ours if rank and ours[name] != at_start.get(name)}
        aside = {name for name in changed if name in used or name.partition("/")[0] in RUNNERS_OWN}
        mirror.copy(there, here, only=tuple(name for name in changed if name not in aside))
        mirror.copy(there, here, only=tuple(aside), into=f"{protocol.RANKS}/{rank}")
        if aside:
            names = ", ".join(sorted(aside)[:3]) + " and more" * (len(aside) > 3)
            print(f"{protocol.NOTE}rank {rank}'s own {names}: in {protocol.RANKS}/{rank}", flush=True)
        for name in sent.keys() - theirs.keys() - used:
            here.delete(name)
    for there in away:  # only now, since two nodes may share a disk
        there.delete("")


def run(order: PlacementSpec, command: list[str], folder: Path) -> int:
    actors = reserve(order, folder)
    places: list[ActorLocation] = ray.get([remote(actor, CommandActor.locate)() for actor in actors])
    ranked = sorted(zip(places, actors, strict=True), key=lambda pair: (not pair[0]["head"], pair[0]["node"]))
    places, nodes = [place for place, _ in ranked], [place["node"] for place, _ in ranked]
    if confined := one_node.placed_variables(nodes, order["ranks"], folder):
        places[0]["ip"] = loopback.ADDRESS  # at which the ranks meet
    folders = mirror.on_nodes(folder, nodes, elsewhere=True)
    here, away = LocalFolder(str(folder)), [there for there in folders.values() if there]
    launcher = "{node_rank}" in command
    words = {"{port}": str(places[0]["port"])} | (launcher_words(places, folder) if launcher else {})
    # Ray leaves these unset if the inventory's [env] tells it to.
    own = {name: ",".join(ids) for kind, name in VISIBLE.items() if (ids := places[0]["devices"].get(kind))}
    variables = rank_variables(places) if order["ranks"] else [own]
    variables = [env | confined for env in variables]
    with _mirrored(here, away, nodes):
        started = []
        for (place, actor), env in zip(ranked, variables, strict=True):
            env[protocol.RUN_DIR] = root = (folders[place["node"]] or here).root
            if launcher:
                if env["LOCAL_RANK"] != "0":  # this actor only holds its device
                    continue
                words |= {"{node_rank}": env["NODE_RANK"], "{hostfile}": f"{root}/{HOSTFILE}"}
            env |= {name: os.environ[name] for name in HANDED_ON if name in os.environ}
            ray.get(remote(actor, CommandActor.start)([words.get(word, word) for word in command], env))
            started.append(actor)
        try:
            return watch(started, away, folder, rank_0_away=folders[nodes[0]] is not None)
        finally:
            kills = [remote(actor, CommandActor.send)(signal.SIGKILL) for actor in actors]
            ray.wait(kills, num_returns=len(kills), timeout=KILL_SECONDS)


def main() -> int:
    ray.init(log_to_driver=False, logging_level="error")
    try:
        return run(json.loads(sys.argv[1]), sys.argv[2:], Path(os.environ[protocol.RUN_DIR]))
    except ray.exceptions.RayError as error:
        print(f"lost a process on {lost() or 'another node'}: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
