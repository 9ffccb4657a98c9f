"""Seeded random faults while jobs run and wait."""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.test_soak import WALL
from tests.lab.machine import until
from tests.runs import kit
from tests.runs.kit import pids

SEED, FAULTS = (int(os.environ.get(f"SOAK_{name}", n)) for name, n in (("SEED", 5), ("FAULTS", 200)))
LIVE = ("PENDING", "QUEUED", "RUNNING")
IN_FLIGHT = 4
# The job's number goes through its working folder, and is in the name of each process that it leaves.
SCRIPT = """echo $N >> /mnt/shared/starts; echo $N > mine-$N
setsid -f env -i sleep 9000.$N; sleep 9000.$N &
for i in $(seq 12); do echo line $i; sleep 0.5; done
until cat mine-* > "$CLUSTERCTL_RUN_DIR/result"; do sleep 0.5; done"""
KINDS = {
    "free": {},
    "queued": {"needs": {"workers": 2, "cpus": 2}},
    "ranks": {"needs": {"workers": 2, "cpus": 2}, "per_worker": True},
}


class Soak:
    """The faults, and what is known of each run."""

    def __init__(self, lab):
        self.lab, self.head, self.rng = lab, lab["n1"], random.Random(SEED)
        self.count, self.numbers, self.removed = 0, {}, set()
        self.endings = {}  # by run and attempt
        self.starts = {}  # how often a run had started when it was seen ended
        self.stopped, self.runs = set(), {}
        self.pool, self.submitting = ThreadPoolExecutor(1), None

    def keep_busy(self):
        """Submits go on under the faults, and so some fail."""
        if self.submitting and not self.submitting.done():
            return
        if self.submitting:
            self.submitting.result()
        if len(self.those(LIVE)) < IN_FLIGHT:
            self.count += 1
            kind = self.rng.choices(list(KINDS), [2, 2, 1])[0]
            options = ["--set", f"name=n{self.count}", "--set", f"env.N={self.count}", "--no-wait"]
            self.submitting = self.pool.submit(self.lab.run, "submit", f"{kind}.toml", *options, code=None)

    def those(self, statuses):
        return [name for name, run in self.runs.items() if run["status"] in statuses and run["has_folder"]]

    def check(self):
        self.runs = kit.listed(self.lab)
        assert not self.removed & set(self.those(("SUCCEEDED", "FAILED", "STOPPED", *LIVE)))
        assert self.numbers.keys() - self.removed <= self.runs.keys(), "a run was lost"
        starts = Counter((self.lab.shared / "starts").read_text().split())
        commands = [command for node in self.lab.hosts.values() for command in node.processes().values()]
        for name, run in self.runs.items():
            if not run["has_folder"]:
                continue
            number, attempt = self.numbers.setdefault(name, run["name"][1:]), (name, run["attempt"])
            if run["status"] in LIVE:
                assert attempt not in self.endings, f"{name} came back"
                continue
            assert self.endings.setdefault(attempt, run) == run, f"{name} ended twice"
            assert self.starts.setdefault(attempt, starts[number]) == starts[number], f"{name} ran again"
            assert f"sleep 9000.{number}" not in commands, f"a process has outlived {run}"
            assert run["status"] != "UNKNOWN" and (run["status"] != "STOPPED" or attempt in self.stopped), run
            if run["status"] == "SUCCEEDED":
                assert (self.lab.run_dir(name) / "result").read_text() == f"{number}\n", run

    def node(self):
        return self.rng.choice(list(self.lab.hosts.values()))

    def one(self, found):
        return [self.rng.choice(found)] if found else []

    def stall(self, node, found):
        kit.send(node, "STOP", found)
        time.sleep(self.rng.choice([1, 1, 2, 6]))
        kit.send(node, "CONT", found)
        return found

    def kill(self, node, found):
        kit.send(node, "KILL", found)
        return found

    # Each fault returns whether it found something to strike.

    def stall_gcs(self):
        return self.stall(self.head, pids(self.head, "gcs_server --"))

    def stall_raylet(self):
        return self.stall(node := self.node(), pids(node, "raylet/raylet "))

    def stall_runner(self):
        return self.stall(self.head, self.one(kit.runners(self.lab)))

    def kill_runner(self):
        return self.kill(self.head, self.one(kit.runners(self.lab)))

    def kill_job(self):
        return self.kill(node := self.node(), self.one(pids(node, "sh -c echo $N")))

    def kill_supervisor(self):
        return self.kill(node := self.node(), pids(node, ".supervisor")) and self.lab.run("up")

    def cut_ssh(self):
        return self.head.sh("pkill -u ada -x sshd", user="root", check=False).returncode == 0

    def full_disk(self):
        with kit.full_disk(self.lab):
            time.sleep(2)
            self.check()
            if self.rng.random() < 0.3:
                self.stop()
        return True

    def partition(self):
        (node := self.node()).sh("nft -f -", user="root", input=WALL)
        time.sleep(self.rng.choice([1, 2, 5]))
        return node.sh("nft delete table ip wall", user="root")

    def stop(self):
        for name in (found := self.one(self.those(LIVE))):
            self.stopped.add((name, self.runs[name]["attempt"]))
            assert self.lab.json("stop", name, "--timeout", self.rng.choice("05"))["status"] not in LIVE
        return found

    def resume_twice(self):
        for name in (found := self.one(self.those(("SUCCEEDED", "FAILED", "STOPPED")))):
            both = [self.lab.start("submit", "--resume", name, "--no-wait") for _ in "12"]
            said = [process.communicate(timeout=600)[0] for process in both]
            taken = [process.returncode for process in both].count(0)
            assert "Traceback" not in str(said) and taken <= 1, said
        return found

    def rm(self):
        for name in (found := self.one(self.those(("SUCCEEDED", "FAILED", "STOPPED")))):
            self.lab.run("rm", name)
            self.removed.add(name)
        return found

    def kill_worker_raylet(self):
        node = self.lab["n2"]
        old = self.kill(node, pids(node, "raylet/raylet "))
        return old and until(lambda: pids(node, "raylet/raylet ") not in ([], old), 300, "a new raylet")

    def kill_head(self):
        kit.restart_head(self.lab)
        return self.lab.run("up")

    def reboot(self):
        (node := self.node()).power_off()
        node.power_on()
        return self.lab.run("up")


# In 200 faults. Those after which Ray has to start anew take most of the time.
SHARES = {Soak.stall_gcs: 20, Soak.stall_raylet: 15, Soak.stall_runner: 20, Soak.full_disk: 25}
SHARES |= {Soak.kill_runner: 20, Soak.kill_job: 15, Soak.kill_supervisor: 6, Soak.cut_ssh: 15}
SHARES |= {Soak.partition: 15, Soak.stop: 15, Soak.resume_twice: 12, Soak.rm: 12}
SHARES |= {Soak.kill_worker_raylet: 3, Soak.kill_head: 4, Soak.reboot: 3}


@pytest.mark.soak
@pytest.mark.timeout(7200)
def test_every_job_ends_once_with_its_own_results_and_leaves_no_process(make_lab):
    lab = make_lab(2)
    kit.small_home(lab, "384m")
    lab["n1"].sh("touch /mnt/shared/starts")
    for kind, keys in KINDS.items():
        job = {"engine": "command", "command": SCRIPT, "recovery": {"max_failures": 1}}
        lab.write(f"{kind}.toml", job | keys)
    lab.run("up")
    soak, made, began = Soak(lab), Counter(), time.monotonic()
    waiting = soak.rng.sample(list(SHARES), FAULTS, counts=[n * -(-FAULTS // 200) for n in SHARES.values()])
    while waiting:
        soak.keep_busy()
        if (fault := waiting.pop(0))(soak):
            made[fault.__name__] += 1
            print(f"{made.total()}: {fault.__name__}, at {time.monotonic() - began:.0f} s", flush=True)
        else:
            waiting.append(fault)
        soak.check()
    soak.submitting.result()
    until(lambda: soak.check() or not any(run["status"] in LIVE for run in soak.runs.values()), 900)
    assert lab.json("submit", "ranks.toml", "--set", "name=n0", "--set", "env.N=0")["status"] == "SUCCEEDED"
    soak.check()
    lab.run("down")
    assert [node.leftovers() for node in lab.hosts.values()] == [{}, {}]
    endings = Counter(
        f"{run['status']} {re.sub(r'[0-9]+', 'N', run['message'][:45])}" for run in soak.endings.values()
    )
    print(json.dumps({"faults": made, "endings": endings}, indent=2))
    assert endings["SUCCEEDED "] > len(soak.endings) / 4
