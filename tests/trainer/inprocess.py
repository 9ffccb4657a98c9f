"""The trainer without Ray: the real loop and the real learner, called in this process."""

import copy
import json
import os

import torch
import torch.distributed as dist

from clusterctl.common.runfolder import protocol
from clusterctl.control.engines import engine_of
from clusterctl.control.engines.base import Capacity
from clusterctl.trainer import loop
from clusterctl.trainer.model import zero
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.sampling import ray_transfer
from clusterctl.trainer.workers.actors import ActorCall, ActorGroup, Slot, StoredResult
from clusterctl.trainer.workers.learner import Learner

HERE = Slot(0, "here", "127.0.0.1", ())
TIMED = ("time/", "memory/", "speed/", "idle/", "rollout/share/", "rollout/gap/", "sync/")


def join_alone():
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        zero.join(dist.HashStore(), 0, 1, torch.device("cpu"), 60)


class LocalLearner(Learner):
    """All of them share this process's group of one."""

    def listen(self, ip):
        return 0

    def load(self, ip, port, roles):
        join_alone()
        self.build(roles)


def learner_alone(job):
    """A learner with all of PPO's models."""
    learner = LocalLearner(job, 0, 1, Ppo(job).loss)
    learner.load("", 0, Ppo(job).roles)
    return learner


class LocalGroup(ActorGroup):
    def __init__(self, name, kind, slot=HERE):
        super().__init__(name, [object.__new__(kind)], [slot], 0)
        self.kind, self.calls = kind, []

    def submit(self, method, *args, each=None, **named):
        args = (*(each or ()), *args)
        self.calls.append(f"forward {args[-1]}" if method == "forward" else method)  # with its role
        if method == "construct":
            self.members = [self.kind(*args[0])]
            return lambda: [None]
        result = getattr(self.members[0], method)(*args, **named)
        return lambda: [result]

    def start_one(self, member, method, *args):
        pending = self.submit(method.__name__, *args)
        return ActorCall(member, lambda: pending()[0])

    def start_stored(self, method):
        stored = copy.deepcopy(self.run(method)[0][1])
        return lambda: [StoredResult(stored, lambda: stored)]

    def beside_driver(self):
        return [0]

    def store_bytes(self):
        return 1 << 30

    @staticmethod
    def share(value):
        return value


class LocalSlots:
    def __init__(self, job):
        self.learners, self.critics, self.engines = [HERE], [HERE] * job.placement.critics, [HERE]
        self.groups = {}

    def start(self, name, kind, slots):
        self.groups[name] = LocalGroup(name, LocalLearner if kind is Learner else kind, slots[0])
        return self.groups[name]

    def clear(self):
        self.groups.clear()


def sender(job, engines, weights, rank, sender_ranks):
    """A back end's, for an engine in this process."""
    return lambda: [engines[0].load_weights(bucket) for bucket in ray_transfer.buckets(weights, 5000)]


def resolve(settings, **changes):
    """The job, with each section of `changes` laid over that of `settings`."""
    merged = settings | {name: settings.get(name, {}) | section for name, section in changes.items()}
    merged["rollout"] = {"backend": "transformers"} | merged.get("rollout", {})
    merged["placement"] = {"learners": 1} | merged.get("placement", {})
    return planned(merged)


def planned(document):
    """The job as the trainer reads it from its run folder."""
    engine = engine_of(document, "job")
    job = engine.prepare(engine.model.model_validate(document), [Capacity("here", 4, 0)]).job
    return engine.model.model_validate(job.model_dump(mode="json"))


def train(job, folder, start=protocol.FRESH):
    """Returns the slots, whose groups know which calls they were given."""
    folder.mkdir(exist_ok=True)
    slots = LocalSlots(job)
    loop.train(job, folder, start, lambda *_: slots)
    return slots


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def outcome(folder):
    """A run's metrics, less those that depend on the machine or the layout."""
    return [
        {name: value for name, value in line.items() if not name.startswith(TIMED)}
        for line in lines(folder / "metrics.jsonl")
    ]
