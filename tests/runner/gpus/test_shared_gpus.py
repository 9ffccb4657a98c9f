"""GPU leases through the installed command. nvidia-smi is a stand-in; Ray, sshd and the accounts are real."""

import pytest

from tests.control.cluster.test_gpu_states import lease
from tests.control.runs import kit
from tests.lab import vendors
from tests.lab.machine import until
from tests.runner.gpus.gpu_kit import (
    BROKER,
    HOLDER,
    KEEPER,
    SEES,
    await_message,
    await_replacement,
    end,
    ended,
    gpu_lab,
    gpus_of,
    hold,
    leases_on,
    notes,
    signal,
    state,
)


@pytest.fixture(scope="module")
def two_clusters(make_module_lab):
    return gpu_lab(make_module_lab, 1, 3)


@pytest.fixture
def lab(two_clusters):
    """One host with three GPUs, and each account's cluster with no job."""
    lab = two_clusters
    vendors.nvidia(lab["n1"], 3)
    yield lab
    for name in {note["job"] for note in notes(lab, "started")}:
        end(lab, name)
    until(lambda: leases_on(lab["n1"]) == 0, 180, "the end of all leases")
    assert not notes(lab, "twice")


BLIND_REWARD = """\
import os
def score(response):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    return len(response)
"""


def test_no_job_gets_a_leased_gpu_even_while_its_broker_and_lease_holder_are_replaced(lab):
    node = lab["n1"]
    hold(lab, "bob", "loading", gpus=2, per_worker=False)
    assert gpus_of(lab, "loading") == ["0", "1"]
    (lab.shared / "sees.py").write_text(SEES)
    lab.write("sees.toml", {"engine": "command", "name": "sees", "command": "python /mnt/shared/sees.py"})
    assert "the job holds no GPU, so it sees none; set needs.gpus to get some" in (
        said := lab.run("submit", "sees.toml").output
    )
    assert "sees ['', '', '2']" in said

    waiting = hold(lab, "ada", "waiting", gpus=2, per_worker=False)
    await_message(lab, "ada", waiting, "leased to bob's cluster lab (n1: GPU 0, 1)")
    keeper = min(pid for pid, line in node.processes("bob").items() if KEEPER in line)
    node.sh(f"kill -KILL {keeper}", user="bob")
    for text in (HOLDER, BROKER):
        holders = signal(node, "bob", "0", HOLDER)
        signal(node, "bob", "KILL", text)
        await_replacement(node, "bob", HOLDER, holders)
    assert sum(KEEPER in line for line in node.processes("bob").values()) == 4
    assert state(lab, "ada", waiting)["status"] == "QUEUED"
    end(lab, "loading")
    assert len(gpus_of(lab, "waiting")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("text", [BROKER, HOLDER])
def test_what_is_frozen_is_replaced_and_frees_only_the_idle_gpus(lab, text):
    node, (busy, idle, wide) = lab["n1"], (f"{name}{len(text)}" for name in ("busy", "idle", "wide"))
    running = hold(lab, "bob", busy)
    hold(lab, "bob", idle, gpus=2, per_worker=False)
    free = gpus_of(lab, idle)
    gpus_of(lab, busy)
    frozen = signal(node, "bob", "STOP", text)
    end(lab, idle)
    hold(lab, "ada", wide, gpus=2)
    assert gpus_of(lab, wide) == free
    await_replacement(node, "bob", text, frozen)
    end(lab, busy)
    assert ended(lab, "bob", running)["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_a_job_whose_lease_another_has_taken_is_stopped_and_told_why(lab):
    node = lab["n1"]
    run = hold(lab, "ada", "loser", per_worker=False)
    [card] = gpus_of(lab, "loser")
    frozen = signal(node, "ada", "STOP", BROKER) + signal(node, "ada", "STOP", KEEPER)
    signal(node, "ada", "KILL", KEEPER)
    thief = lease(node, vendors.gpu_uuid(int(card)), "bob", "vision")
    node.sh(f"kill -CONT {frozen[0]}", check=False)
    found = ended(lab, "ada", run)
    node.sh(f"kill {thief}", user="bob")
    assert found["status"] == "FAILED"
    assert f"lost its lease on n1's GPU {card}, which bob's cluster vision has" in found["message"]


@pytest.mark.slow
def test_a_job_that_computes_on_a_gpu_that_it_has_not_leased_is_named_and_stopped(lab):
    node = lab["n1"]
    honest = hold(lab, "ada", "honest")
    [card] = gpus_of(lab, "honest")
    keys = {"name": "guest", "recovery": {"max_failures": 2}}
    guest = kit.submit(lab, "exec sleep 4711", "--no-wait", **keys)["id"]
    [pid] = until(lambda: [pid for pid, line in node.processes().items() if line == "sleep 4711"])
    other = (int(card) + 1) % 3
    vendors.nvidia(node, 3, users={int(card): max(kit.pids(node, "hold.py honest")), other: pid})
    found = ended(lab, "ada", guest)
    assert (found["status"], found["failures"]) == ("FAILED", 0)
    assert f"its process {pid} was computing on n1's GPU {other}, which it has not leased" in found["message"]
    assert pid not in node.processes()
    end(lab, "honest")
    assert ended(lab, "ada", honest)["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_unusable_gpus_are_not_given_out_and_an_exclusive_one_is_not_shared(lab):
    vendors.nvidia(lab["n1"], 3, faults={0: "drain", 1: "hidden", 2: "exclusive"})
    hold(lab, "ada", "alone")
    assert gpus_of(lab, "alone") == ["2"]
    said = await_message(lab, "ada", hold(lab, "ada", "next"), "in use by alone")
    assert "failed: needs a reset (n1: GPU 0); in use by a hidden process (n1: GPU 1)" in said
    lab.write("half.toml", {"engine": "command", "command": "true", "needs": {"gpus": 0.5}})
    assert "n1 has GPUs in the mode Exclusive_Process" in lab.run("submit", "half.toml", code=2).stderr
    end(lab, "alone")
    assert gpus_of(lab, "next") == ["2"]


@pytest.mark.slow
def test_a_reward_sees_no_gpu(lab):
    from tests.control.runs.model_kit import write_tiny_job  # it imports torch

    job = write_tiny_job(lab, train={"steps": 1}, placement={"device": "cpu", "learners": 1})
    lab.write("task/reward.py", BLIND_REWARD)
    assert 'it sees none; set placement.device = "cuda" to get some' in lab.run("submit", job).output


def test_a_job_gets_the_gpu_that_is_neither_in_use_nor_failed(lab):
    vendors.nvidia(lab["n1"], 3, users={0: 1}, faults={1: "ecc"})
    hold(lab, "ada", "first")
    assert gpus_of(lab, "first") == ["2"]
    second = hold(lab, "ada", "second", per_worker=False)
    said = await_message(lab, "ada", second, "in use by first")
    assert "root's process 1 (n1: GPU 0)" in said
    assert "failed: uncorrectable ECC errors (n1: GPU 1)" in said
    vendors.nvidia(lab["n1"], 3, users={0: 1})
    assert gpus_of(lab, "second") == ["1"]
