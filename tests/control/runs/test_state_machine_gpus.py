"""The model of test_state_machine.py for two clusters on one host, whose runs want its GPUs.

The tickets, brokers, lease holders, keepers and leases are real, and are killed and frozen in seeded orders.
Ray is a stand-in. A job's process outlives its runner. The rule is that no GPU has two users.
"""

import contextlib
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from clusterctl.node.files import file_io
from clusterctl.node.gpus import gpu_broker, lease_keeper, leases
from clusterctl.node.host import procs
from clusterctl.node.runs import run_state, run_storage
from clusterctl.runner.queue.admission import Ticket
from clusterctl.runner.record.folder import RunFolder
from tests.control.runs.stand_in_gpus import Scheduler
from tests.control.runs.test_state_machine import World
from tests.lab import REPO
from tests.lab.machine import until

KINDS = ("direct", "placed", "undeclared")


def use_gpus(folder, *job):
    """A method for a runner's RunFolder."""
    threading.Thread(target=start_job, args=job, daemon=True).start()


def start_job(ray, submission, kind, count):
    scheduler = Scheduler(ray)
    cluster = ray.name
    slots = {}
    os.environ["RAY_ADDRESS"] = str(ray)
    if kind != "undeclared":
        request = {"cluster": cluster, "submission": submission, "labels": {}, "on_head": kind == "direct"}
        ticket = Ticket(submission, time.time(), [{"GPU": count}], gpus=request)
        while ticket.obstacle():
            time.sleep(0.03)
    with (ray / f"demand-{submission}").open("w") as demand:
        fcntl.flock(demand, fcntl.LOCK_EX)
        while kind != "direct" and not (slots := scheduler.take(count)):
            time.sleep(0.03)
    gpus = [(ray.parent / gpu).open("a") for gpu in slots or ticket.head_gpus]
    for gpu in gpus:
        try:
            fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (ray.parent / "twice").write_text(f"{submission} of {cluster} on {gpu.name}")
    env = os.environ | {procs.MARK: cluster, procs.RUN_MARK: submission}
    seconds = "2" if kind == "undeclared" else "9000"
    held = [file.fileno() for file in [*gpus, *slots.values()]]
    process = subprocess.Popen(["sleep", seconds], env=env, pass_fds=held)
    for gpu in gpus:
        file_io.write_json(Path(f"{gpu.name}.user"), {"cluster": cluster, "job": procs.identity(process.pid)})
    (ray / f"started-{submission}").touch()
    for file in [*gpus, *slots.values()]:
        file.close()


def supervise(queue, cluster, env):
    watch = gpu_broker.Watch(queue, cluster, lambda: (sys.executable, env, REPO))
    while True:
        watch.look()
        time.sleep(gpu_broker.LOOK_SECONDS)


class SharedGpus(World):
    def __init__(self, host, name, code, rng):
        self.ray = host / f"{name}-{host.name}"
        self.ray.mkdir()
        super().__init__(self.ray, code, rng)
        self.cluster = self.ray.name
        self.gpus = Scheduler(self.ray).gpus
        self.queue = self.ray / gpu_broker.QUEUE
        env = os.environ | {procs.MARK: self.cluster, "RAY_ADDRESS": str(self.ray)}
        env |= {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
            "PYTHONPATH": f"{REPO}/tests/control/runs/stand_in_ray",
        }
        self.head.kill()
        self.head.wait()
        self.head = subprocess.Popen([f"--log_dir={self.ray}/logs", "9000"], executable="sleep", env=env)
        (self.ray / "raylet").write_text(str(self.head.pid))
        arguments = self.queue, self.cluster, env
        self.supervisor = multiprocessing.get_context("fork").Process(target=supervise, args=arguments)
        self.supervisor.start()
        self.jobs = {}
        self.seen = Counter()

    def close(self):
        self.supervisor.kill()
        self.supervisor.join()
        super().close()
        procs.end(self.cluster, [None])

    def is_guarded(self):
        return file_io.read_json(self.queue / gpu_broker.REPORT).get("guarded")

    def race(self, run_id, count, **changes):
        if runner := super().race(run_id, count, **changes):
            kind = self.rng.choice(KINDS)
            self.jobs[runner] = submission = f"{runner.submission}-{kind}"
            runner.do(
                "use_gpus", self.ray, submission, kind, 1 if kind == "undeclared" else self.rng.choice([1, 2])
            )
        return runner

    def _strike(self, what, pids, number):
        if pids:
            procs.send([self.rng.choice(sorted(pids))], number)
            self.seen[what, number] += 1

    def _broker(self):
        return {*filter(None, [procs.living(file_io.contents(self.queue / gpu_broker.LOCK).decode())])}

    def _holders(self):
        names = dict.fromkeys(procs.members(self.cluster, []), b"")
        for pid in names:
            with contextlib.suppress(OSError):
                names[pid] = Path(f"/proc/{pid}/comm").read_bytes()
        return {pid for pid, name in names.items() if name == b"LeaseHolder\n"}

    def kill_broker(self):
        self._strike("broker", until(self._broker), signal.SIGKILL)

    def freeze_broker(self):
        self._strike("broker", until(self._broker), signal.SIGSTOP)

    def kill_holder(self):
        self._strike("holder", until(self._holders), signal.SIGKILL)

    def freeze_holder(self):
        self._strike("holder", until(self._holders), signal.SIGSTOP)

    def wake_holders(self):
        procs.send(self._holders(), signal.SIGCONT)

    def kill_keeper(self):
        for gpu in self.gpus:
            pair = procs.members(f"{procs.identity(self.head.pid)} {gpu}", [], lease_keeper.MARK)
            self._strike("keeper", pair if len(pair) == 2 else (), signal.SIGKILL)

    def has_started(self, runner):
        return (self.ray / f"started-{self.jobs[runner]}").exists()

    def check_gpus(self):
        assert not (twice := file_io.contents(self.ray.parent / "twice")), twice
        users = {gpu: file_io.read_json(self.ray.parent / f"{gpu}.user") for gpu in self.gpus}
        holders = leases.holders_and_claims()[0]
        for gpu, user in users.items():
            if procs.living(user.get("job")):
                assert holders.get(leases.key(gpu)) == leases.holder_for(user["cluster"]), (gpu, user)


FAULTS = [SharedGpus.kill_broker, SharedGpus.freeze_broker, SharedGpus.kill_holder, SharedGpus.freeze_holder]
WEIGHTS = {World.submit: 5, World.resume: 1, World.advance: 4, World.stop: 1, World.kill: 2, World.rm: 1}
WEIGHTS |= dict.fromkeys([*FAULTS, SharedGpus.wake_holders], 1) | {SharedGpus.kill_keeper: 2}


@pytest.fixture
def worlds(tmp_path, monkeypatch):
    monkeypatch.setattr(run_state, "HEAD_SECONDS", 0)
    monkeypatch.setattr(run_storage, "LOCK_SECONDS", 0.05)
    monkeypatch.setattr(gpu_broker, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr("clusterctl.runner.queue.admission.BROKER_STARTS", 1000)
    monkeypatch.setattr(RunFolder, "use_gpus", use_gpus, raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    host, code = tmp_path / os.urandom(4).hex(), tmp_path / "code"
    host.mkdir()
    code.mkdir()
    (code / "main.py").write_text("pass")
    with contextlib.ExitStack() as stack:
        made = [SharedGpus(host, name, code, random.Random()) for name in "ab"]
        yield [stack.enter_context(contextlib.closing(world)) for world in made]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
@pytest.mark.long
def test_no_gpu_has_two_users_whatever_is_killed_or_frozen(worlds, seed):
    rng = worlds[0].rng = worlds[1].rng = random.Random(seed)

    def holds(condition):
        worlds[0].check_gpus()
        return condition()

    def live():
        return [(world, run) for world in worlds for run in world.model.values() if run.runner]

    def on_gpus():
        def started():
            return [run for world, run in live() if world.has_started(run.runner)]

        return until(lambda: holds(started), 60, "the start of a job")

    until(lambda: all(world.is_guarded() for world in worlds))
    steps = rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=100 if seed else 20) + FAULTS
    for step in rng.sample(steps, len(steps)):
        world = rng.choice(worlds)
        print(world.cluster, step.__name__)
        if step in FAULTS:  # it strikes while a job has GPUs, and another wants some
            worlds[worlds[0] is world].submit()
            on_gpus()
        step(world)
        world.check()
        for _ in range(4):
            time.sleep(0.05)
            world.check_gpus()

    # Nothing is woken: what is frozen has to be replaced, for every job to get its turn.
    while live():
        for run in on_gpus():
            run.lose_runner("FAILED")
    keys = set(map(leases.key, worlds[0].gpus))
    until(
        lambda: holds(lambda: not keys & leases.holders_and_claims()[0].keys()), 60, "the end of all leases"
    )
    assert all(list(world.ray.glob("started-*")) for world in worlds)
    assert len(sum((world.seen for world in worlds), Counter())) >= len(FAULTS)
