"""Runs a command on the nodes that have its resources: once, as a driver, or once for each rank.

The arguments are a PlacementSpec as JSON, then the command. Its output, its exit status and its run folder
come back as if it had run on the head. A command with the word {node_rank} is a launcher: it runs once on
each node, and starts that node's ranks itself.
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

from clusterctl.common.runfolder import loopback, protocol
from clusterctl.common.runfolder.spec import PlacementSpec
from clusterctl.common.runfolder.working_copies import HOSTFILE
from clusterctl.node import Refusal
from clusterctl.node.gpus import gpu_numbers
from clusterctl.runner import nodes
from clusterctl.runner.copies.mirror import Mirror
from clusterctl.runner.launch import one_node
from clusterctl.runner.launch.command_actor import KILL_SECONDS, VISIBLE, ActorLocation, CommandActor
from clusterctl.runner.nodes import remote

ROOM_SECONDS = 600
# The variables that the runner and Ray's job supervisor set, beyond the job's own.
HANDED_ON = (protocol.START, protocol.SEATS, "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_ADDRESS", "PYTHONUNBUFFERED")


def reserve(placement: PlacementSpec, folder: Path) -> list[Any]:
    """Starts a CommandActor in each bundle, and returns the actors once Ray has placed them all.

    Ranks share a placement group, so that all start or none. A driver has no group, since its own actors and
    tasks would be confined to that group.
    """
    bundle = dict(placement["bundle"])
    actor_class = ray.remote(CommandActor)
    options = {"num_cpus": bundle.pop("CPU", 0), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}

    if placement["ranks"]:
        group = ray.util.placement_group([placement["bundle"]] * placement["count"], "PACK")
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(placement["count"])]
        actors = [actor_class.options(**options, scheduling_strategy=where).remote() for where in strategies]
    else:
        labels = {"label_selector": placement["labels"]} if placement["labels"] else {}
        actors = [actor_class.options(**options, **labels).remote()]

    ready = [remote(actor, CommandActor.locate)() for actor in actors]
    deadline = time.monotonic() + ROOM_SECONDS
    while ray.wait(ready, num_returns=len(ready), timeout=0.5)[1]:
        if (folder / protocol.STOP).exists():
            sys.exit(protocol.EXIT_STOPPED)
        if time.monotonic() > deadline:
            sys.exit(
                f"no node had room for {placement['bundle']} in {ROOM_SECONDS} s; see `clusterctl status`"
            )
    return actors


def rank_variables(places: list[ActorLocation]) -> list[dict[str, str]]:
    """Returns, for each rank, the variables that torchrun and DeepSpeed would set.

    `places` is ordered by rank, and the ranks of each node are adjacent.
    """
    hosts = list(dict.fromkeys(place["node"] for place in places))
    found = []
    for rank, place in enumerate(places):
        near = [index for index, other in enumerate(places) if other["node"] == place["node"]]
        numbers = {
            ("RANK", "ROLE_RANK"): rank,
            ("WORLD_SIZE", "ROLE_WORLD_SIZE"): len(places),
            ("LOCAL_RANK",): near.index(rank),
            ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"): len(near),
            ("GROUP_RANK", "NODE_RANK", "CROSS_RANK"): hosts.index(place["node"]),
            ("GROUP_WORLD_SIZE", "CROSS_SIZE"): len(hosts),
            ("MASTER_ADDR",): places[0]["ip"],
            ("MASTER_PORT",): places[0]["port"],
        }

        variables = {name: str(value) for names, value in numbers.items() for name in names}
        for kind, name in VISIBLE.items():  # each rank sees all of its node's, and picks by LOCAL_RANK
            devices = [device for index in near for device in places[index]["devices"].get(kind, [])]
            if devices:
                variables[name] = ",".join(dict.fromkeys(devices))
        found.append(variables)
    return found


def _driver_variables(place: ActorLocation) -> dict[str, str]:
    """Returns the variables that name a driver's devices.

    Ray leaves these variables unset if the inventory's [env] tells it to.
    """
    variables = {}
    for kind, name in VISIBLE.items():
        devices = place["devices"].get(kind)
        if devices:
            variables[name] = ",".join(devices)
    return variables


def launcher_words(places: list[ActorLocation], folder: Path) -> dict[str, str]:
    """Writes DeepSpeed's hostfile, and returns the values for the placeholders in its launcher's command.

    The host names are made up, which works because the launcher uses no SSH.
    """
    held: dict[str, list[str]] = {}
    for place in places:
        devices = [device for kind in VISIBLE for device in place["devices"].get(kind, [])]
        held.setdefault(place["node"], []).extend(devices)

    hosts = {}
    for node_rank, (node_id, devices) in enumerate(held.items()):
        hosts[f"node{node_rank}"] = sorted(_indices(node_id, devices))

    (folder / HOSTFILE).write_text("".join(f"{name} slots={ids[-1] + 1}\n" for name, ids in hosts.items()))
    included = "@".join(f"{name}:{','.join(map(str, ids))}" for name, ids in hosts.items())
    return {"{devices}": included, "{master}": places[0]["ip"]}


def _indices(node_id: str, devices: list[str]) -> list[int]:
    """Returns the numbers of a node's devices, which Ray may name by their UUIDs.

    DeepSpeed's launcher takes only numbers, and makes them its ranks' CUDA_VISIBLE_DEVICES.
    """
    if all(device.isdecimal() for device in devices):
        return [int(device) for device in devices]
    return nodes.on(node_id)(gpu_numbers.indices)(devices)


def watch(actors: list[Any], mirror: Mirror) -> int:
    """Relays the output of the actors' commands, and returns the exit status of the first that fails, or 0.

    A rank's failure ends the wait at once, unless all ranks have been asked to end.
    """
    running = dict(enumerate(actors))
    status = 0
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    passed_on = False

    while running and (passed_on or not status):
        news = ray.get([remote(actor, CommandActor.poll)() for actor in running.values()])
        for rank, (output, code) in zip(list(running), news, strict=True):
            if code and len(actors) > 1:
                output += f"rank {rank} ended with status {code}\n".encode()
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            if code is not None:
                if not status:
                    status = 128 - code if code < 0 else code  # a shell's status for a signal
                del running[rank]

        if terminated.is_set() and not passed_on:
            ray.get([remote(actor, CommandActor.send)(signal.SIGTERM) for actor in actors])
            passed_on = True
        mirror.relay_stop()
        mirror.follow()
    return status


def run(placement: PlacementSpec, command: list[str], folder: Path) -> int:
    """Runs the command on its nodes, brings its files back to the run folder, and returns its exit status."""
    actors = reserve(placement, folder)
    places: list[ActorLocation] = ray.get([remote(actor, CommandActor.locate)() for actor in actors])
    ranked = sorted(zip(places, actors, strict=True), key=lambda pair: (not pair[0]["head"], pair[0]["node"]))
    places = [place for place, _ in ranked]
    names = nodes.names()

    confined = one_node.placed_variables([place["node"] for place in places], placement["ranks"], folder)
    if confined:
        places[0]["ip"] = loopback.ADDRESS  # the address at which the ranks meet

    launcher = "{node_rank}" in command
    words = {"{port}": str(places[0]["port"])}
    if launcher:
        words |= launcher_words(places, folder)

    variables = rank_variables(places) if placement["ranks"] else [_driver_variables(places[0])]
    variables = [env | confined for env in variables]
    if launcher:  # the launcher's numbers are those of nvidia-smi, if the GPUs are named by their UUIDs
        variables = [env | gpu_numbers.order_for(env) for env in variables]

    mirror = Mirror(folder)
    roots = mirror.lend([names[place["node"]] for place in places])

    started = []
    for (place, actor), env in zip(ranked, variables, strict=True):
        root = roots[names[place["node"]]]
        env[protocol.RUN_DIR] = root
        if launcher:
            if env["LOCAL_RANK"] != "0":  # this actor only holds its device
                continue
            words |= {"{node_rank}": env["NODE_RANK"], "{hostfile}": f"{root}/{HOSTFILE}"}
        env |= {name: os.environ[name] for name in HANDED_ON if name in os.environ}
        ray.get(remote(actor, CommandActor.start)([words.get(word, word) for word in command], env))
        started.append(actor)
    try:
        status = watch(started, mirror)
    finally:
        kills = [remote(actor, CommandActor.send)(signal.SIGKILL) for actor in actors]
        ray.wait(kills, num_returns=len(kills), timeout=KILL_SECONDS)

    is_last = not status or (folder / protocol.STOP).exists()
    mirror.recall.all(release=is_last)  # the runner tries again for what is left, and says where it is
    return status


def main() -> int:
    """Runs the command from this process's arguments, and prints the reason if it cannot be run."""
    ray.init(log_to_driver=False, logging_level="error")
    try:
        return run(json.loads(sys.argv[1]), sys.argv[2:], Path(os.environ[protocol.RUN_DIR]))
    except ray.exceptions.RayError as error:
        print(f"lost a process on {nodes.lost() or 'another node'}: {error}")
    except (OSError, Refusal) as error:
        print(f"cannot start the command on its nodes: {error}")
    return 1


if __name__ == "__main__":
    sys.exit(main())
