"""What a save and a restore send between two hosts, counted on their interfaces, and faults in a save."""

import json
import re

import pytest

from tests.lab.lab import merged
from tests.lab.machine import until
from tests.trainer import tiny
from tests.trainer.inprocess import lines, outcome

pytestmark = pytest.mark.slow

JOB = {
    "model": {"path": "node:/mnt/shared/model"},
    "data": {"train": "node:/mnt/shared/train.jsonl"},
    "reward": {"function": "reward.py:score", "timeout": 600},
    "algorithm": {"advantage": "rloo", "kl_coef": 0.0},
    "rollout": {"backend": "transformers", "prompts": 2, "samples": 2, "max_new_tokens": 4},
    "train": {"steps": 5, "lr": 1e-4, "zero_stage": 2},
    "placement": {"learners": 2, "cpus": 1},
    "checkpoint": {"every": 2, "copies": 1},
}
# In step N the reward waits on the head while the file gate-N is there, but not in the submit's trial.
GATED_REWARD = """
import os, pathlib, time
def score(response):
    metrics = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl")
    step = metrics.read_text().count("\\n") + 1 if metrics.with_name("state.json").exists() else 0
    while pathlib.Path.home().joinpath(f"gate-{step}").exists():
        pathlib.Path.home().joinpath(f"at-{step}").touch()
        time.sleep(0.1)
    return sum(response.encode()) % 7
"""
NOISE = 0.03  # of a state: Ray's own messages, and the packets' headers
SENT_TO_HEAD = "the run folder cannot be written from n2"


def start_lab(make_module_lab, **cluster):
    lab = make_module_lab(2)
    tiny.save_task(lab.shared)
    tiny.save_model(lab.shared / "model", hidden_size=256, intermediate_size=1201, num_hidden_layers=4)
    (lab.shared / "model/model.safetensors").chmod(0o644)
    lab.write("reward.py", GATED_REWARD)
    lab.inventory(cluster=cluster)
    lab.run("up")
    lab.has_storage = "storage" in cluster
    return lab


class Run:
    def __init__(self, lab, gates, **changes):
        self.lab = lab
        lab.write("job.toml", merged(JOB, changes))
        self.submit(gates)
        stored = lab.shared / "clusterctl-ada/runs" / self.id
        self.folder = stored if lab.has_storage else lab.run_dir(self.id)

    def submit(self, gates, *options):
        self.lab["n1"].sh("rm -f at-* gate-*; touch " + " ".join(f"gate-{step}" for step in gates))
        self.sent = self.counters()
        self.id = self.lab.json("submit", "job.toml", "--no-wait", *options)["id"]

    def counters(self):
        return [sum(map(self.lab[host].sent, ("eth0", "ib0"))) for host in ("n1", "n2")]

    def reach(self, step, logged=""):
        """Returns the bytes that each host has sent since the last gate, or the submit."""
        there = self.lab["n1"].home / f"at-{step}"
        until(lambda: (there.exists() and logged in self.log()) or self.status() == "FAILED", 300)
        assert self.status() == "RUNNING", self.log()
        before, self.sent = self.sent, self.counters()
        return [now - then for now, then in zip(self.sent, before, strict=True)]

    def open(self, step):
        (self.lab["n1"].home / f"gate-{step}").unlink()

    def log(self):
        return (self.folder / "log.txt").read_text()

    def status(self):
        file = self.folder / "state.json"
        return file.exists() and json.loads(file.read_text())["status"]

    def end(self):
        """Returns the metrics and the last checkpoint's checksum."""
        until(lambda: self.status() not in ("PENDING", "RUNNING"), 400, "the end of the run")
        assert self.status() == "SUCCEEDED", self.log()
        assert self.checkpoints() == ["step-000005"]
        manifest = json.loads((self.folder / "checkpoints/step-000005/checkpoint.json").read_text())
        return outcome(self.folder), manifest["crc32"]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())


def count(lab, stage):
    """Returns what each host sends for a save and for a restore, as shares of the state, and the run."""
    run = Run(lab, [1, 2, 3], train={"zero_stage": stage})
    start = run.reach(1)
    run.open(1)
    step = run.reach(2)
    run.open(2)
    step_and_save = run.reach(3, "saved the checkpoint of step 2")
    size = (run.folder / "checkpoints/step-000002/policy.safetensors").stat().st_size
    assert lab.json("stop", run.id, "--timeout", "1")["checkpoint"] == 2
    run.submit([3], "--resume", run.id)
    start_and_restore = run.reach(3, "resumed from the checkpoint of step 2")
    run.open(3)
    # At each start learner 0 broadcasts the weights, and Ray may put it on either host.
    weights = (lab.shared / "model/model.safetensors").stat().st_size
    hosts = re.findall(r"learner 0 is on n(\d)", run.log())
    for sent, host in zip((start, start_and_restore), hosts, strict=True):
        sent[int(host) - 1] -= weights
    save = [(both - one) / size for both, one in zip(step_and_save, step, strict=True)]
    restore = [(both - one) / size for both, one in zip(start_and_restore, start, strict=True)]
    print(f"stage {stage}, {size:,} bytes; n1 and n2 send {save} in a save and {restore} in a restore")
    return save, restore, run


class TestOwnDisks:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, make_module_lab):
        lab = start_lab(make_module_lab)
        yield lab
        lab.run("down", "--force")

    def test_the_other_hosts_half_crosses_once_each_way(self, lab):
        save, restore, run = count(lab, 2)
        assert save == pytest.approx([0, 1 / 2], abs=NOISE)
        assert restore == pytest.approx(
            [1 / 2 + 1 / 6, 1 / 6], abs=2 * NOISE
        )  # they swap halves of the weights
        assert run.end() and SENT_TO_HEAD in run.log()

    def test_a_state_that_the_head_has_too_is_saved_with_no_network(self, lab):
        save, restore, run = count(lab, 0)
        assert save == pytest.approx([0, 0], abs=NOISE)
        assert restore == pytest.approx([1, 0], abs=2 * NOISE)
        run.end()


class TestSharedStorage:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, make_module_lab):
        return start_lab(make_module_lab, storage="/mnt/shared")

    @pytest.fixture(scope="class")
    @classmethod
    def counted(cls, lab):
        save, restore, run = count(lab, 2)
        return save, restore, run.end(), run.log()

    def test_no_part_goes_between_the_hosts(self, counted):
        save, restore, _, log = counted
        assert save == pytest.approx([0, 0], abs=NOISE)
        assert restore == pytest.approx([1 / 6, 1 / 6], abs=2 * NOISE)
        assert "learner writer 0 is on n2" in log and SENT_TO_HEAD not in log

    def test_a_writer_that_stalls_and_dies_costs_only_its_own_checkpoint(self, lab, counted):
        run = Run(lab, [3, 5], recovery={"max_failures": 1})
        run.reach(3, "saved the checkpoint of step 2")
        [writer] = [pid for pid, args in lab["n2"].processes().items() if "LearnerWriter" in args]
        lab["n2"].sh(f"kill -STOP {writer}")
        run.open(3)
        run.reach(5)  # training has gone on
        assert run.checkpoints() == ["step-000002", "step-000004.partial"]
        before = lines(run.folder / "metrics.jsonl")[:2]
        lab["n2"].sh(f"kill -9 {writer}")
        run.open(5)
        assert run.end() == counted[2]
        assert re.search(r"learner writer 0 on n2 .* was lost", run.log())
        assert "resumed from the checkpoint of step 2" in run.log()
        assert lines(run.folder / "metrics.jsonl")[:2] == before

    def test_a_host_that_sees_the_folder_through_an_overlay_sends_its_part(self, lab, counted):
        run = Run(lab, [1])
        run.reach(1)
        inside = f"/mnt/shared/{run.folder.relative_to(lab.shared)}"
        layers = f"lowerdir={inside},upperdir=/tmp/x/upper,workdir=/tmp/x/work"
        scratch = "mkdir /tmp/x && mount -t tmpfs layers /tmp/x && mkdir /tmp/x/upper /tmp/x/work"
        lab["n2"].sh(f"{scratch} && mount -t overlay -o {layers} overlay {inside}", user="root")
        run.open(1)
        assert run.end() == counted[2]
        assert "learner writer 0 is on n2" in run.log() and SENT_TO_HEAD in run.log()
