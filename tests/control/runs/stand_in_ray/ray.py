"""As much of Ray as the GPU broker uses, for one node. It is `ray` on the PYTHONPATH of a real broker.

An actor is a forked process, which ends with its owner unless it is frozen. Placement groups are files.
"""

import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace as Names

from tests.control.runs.stand_in_gpus import GPU_COUNT, Scheduler, hurry

SCHEDULER = Scheduler(Path(os.environ["RAY_ADDRESS"]))


class RayError(Exception):
    pass


class ActorDiedError(RayError):
    pass


class GetTimeoutError(RayError):
    pass


class Group:
    def __init__(self, key):
        self.file = SCHEDULER.folder / f"group-{key.hex()}"

    def wait(self, seconds):
        return self.file.exists()


class Call:
    def __init__(self, actor=None, result=None):
        self.actor, self.result = actor, result

    def is_ready(self):
        while self.result is None and self.actor.pipe.poll():
            try:
                answer = self.actor.pipe.recv()
                self.actor.calls.pop(0).result = answer
            except (EOFError, OSError):
                self.result = ActorDiedError()
        return self.result is not None


class Actor:
    def __init__(self, kind, arguments):
        self.pipe, theirs = multiprocessing.Pipe()
        self.calls, self.update = [], Names(remote=self._call)
        if not os.fork():
            try:
                os.closerange(3, theirs.fileno())
                os.closerange(theirs.fileno() + 1, 1024)
                Path("/proc/self/comm").write_text("LeaseHolder")
                held = kind(*arguments)
                while True:
                    theirs.send(held.update(theirs.recv()))
            except EOFError:  # its owner has ended
                pass
            except Exception:
                traceback.print_exc()  # into the broker's log
            finally:
                os._exit(0)
        theirs.close()

    def _call(self, orders):
        self.calls.append(call := Call(self))
        try:
            self.pipe.send(orders)
        except OSError:
            call.result = ActorDiedError()
        return call


def remote(kind=None, **_):
    def probe(scheduling_strategy):
        return Names(remote=lambda: Call(result=scheduling_strategy.file.read_text()))

    if not kind:
        return lambda function: Names(options=probe)
    return Names(options=lambda **_: Names(remote=lambda *arguments: Actor(kind, arguments)))


def wait(calls, num_returns=1, timeout=0):
    deadline = time.monotonic() + timeout
    while sum(call.is_ready() for call in calls) < num_returns and time.monotonic() < deadline:
        time.sleep(0.005)
    return [call for call in calls if call.is_ready()], None


def get(call, timeout=0):
    if not call.is_ready():
        raise GetTimeoutError("no answer")
    if isinstance(call.result, RayError):
        raise call.result
    return call.result


def kill(actor):
    """A frozen process does not obey."""
    actor.pipe.close()


def placement_group(bundles, name, lifetime=None, **_):
    assert lifetime == "detached"
    group = Group(os.urandom(6))
    SCHEDULER.withhold(group.file)
    return group


def placement_group_table():
    facts = {"name": "clusterctl-withheld-", "state": "CREATED", "bundles_to_node_id": {0: "n1"}}
    return {file.name.removeprefix("group-"): facts for file in SCHEDULER.folder.glob("group-*")}


def nodes():
    resources = {"GPU": GPU_COUNT, "node:__internal_head__": 1}
    return [{"Alive": True, "NodeID": "n1", "NodeManagerAddress": "n1", "Labels": {}, "Resources": resources}]


def init(*_, **__):
    from clusterctl.node.gpus import gpu_health
    from clusterctl.node.jobs import boot
    from clusterctl.runner.gpus.pool import Pool

    hurry()
    boot.raylet, gpu_health.read = SCHEDULER.raylet, lambda models: []
    Pool.has_driver = lambda _, submission: not submission.endswith("direct")
    Pool.lacks_gpus = lambda _: SCHEDULER.has_demand()


PlacementGroupID = bytes
cloudpickle = Names(register_pickle_by_value=lambda module: None)
_private = Names(state=Names(available_resources_per_node=lambda: {"n1": {"GPU": SCHEDULER.idle_count()}}))
exceptions = Names(RayError=RayError, ActorDiedError=ActorDiedError, RayActorError=ActorDiedError)
exceptions.NodeDiedError = exceptions.TaskUnschedulableError = ActorDiedError
exceptions.ActorUnschedulableError, exceptions.GetTimeoutError = ActorDiedError, GetTimeoutError
util = Names(placement_group=placement_group, placement_group_table=placement_group_table)
util.remove_placement_group = lambda group: SCHEDULER.remove(group.file)
sys.modules["ray.util"] = util
sys.modules["ray.util.placement_group"] = Names(PlacementGroup=Group)
sys.modules["ray.util.scheduling_strategies"] = Names(
    PlacementGroupSchedulingStrategy=lambda group: group, NodeAffinitySchedulingStrategy=lambda *_, **__: None
)
