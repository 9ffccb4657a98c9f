"""`[placement.on]` and unlike GPUs, through the installed command. nvidia-smi and CUDA are stand-ins."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from clusterctl.node.gpus import leases
from tests.control.cluster.test_prestarted import plain_ray
from tests.lab import vendors
from tests.lab.lab import merged
from tests.lab.machine import until
from tests.lab.vendors import A100, RTX_5090, T4
from tests.runner.gpus.gpu_kit import await_message, state
from tests.trainer import tiny

pytestmark = pytest.mark.slow
CARDS = {"n1": [T4, A100, T4], "n2": [RTX_5090] * 4, "n3": [A100]}
RACKS = {"n1": "a", "n2": "a", "n3": "b"}
# A process that has a GPU says which, and stays in its import of torch until the test ends the job.
TORCH = """\
import os, pathlib, socket, sys, time
if cards := os.environ.get("CUDA_VISIBLE_DEVICES"):
    folder = pathlib.Path("/mnt/shared", os.environ["NAME"])
    (folder / f"{socket.gethostname()} {cards}").touch()
    while not (folder / "end").exists():
        time.sleep(0.1)
    os._exit(1)
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules["torch"]
import torch
"""


def prepare(lab):
    (lab.shared / "no_cuda").mkdir()
    (lab.shared / "no_cuda/torch.py").write_text(TORCH)
    lab.task = tiny.save_task(lab.shared, "/mnt/shared")


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(3)
    for name, cards in CARDS.items():
        vendors.nvidia(lab[name], cards)
    prepare(lab)
    nodes = {name: {"gpus": len(CARDS[name]), "cpus": 8, "labels": {"rack": RACKS[name]}} for name in CARDS}
    lab.inventory(nodes=nodes)
    lab.said_by_up = lab.run("up").output
    return lab


def write(lab, name, **changes):
    (lab.shared / name).mkdir()
    (lab.shared / name).chmod(0o777)
    own = {"name": name, "env": {"PYTHONPATH": "/mnt/shared/no_cuda", "NAME": name}}
    lab.write(f"{name}.toml", merged(lab.task | own, changes))
    return f"{name}.toml"


def submit(lab, name, **changes):
    return lab.json("submit", write(lab, name, **changes), "--no-wait", "--force")["id"]


def roles(lab, run, processes):
    """The GPUs of each role, by the run's log. The learners' and critics' processes see just those."""

    def logged():
        log = lab.run_dir(run) / "log.txt"
        found = re.findall(r"(\w+) \d+ is on (n\d) \S+, GPU (\S+)", log.read_text() if log.exists() else "")
        assert len(found) >= processes or state(lab, "ada", run)["status"] != "FAILED", log.read_text()
        return len(found) >= processes and found

    until((lab.run_dir(run) / "state.json").exists, 120, f"the start of {run}")
    found = {}
    for role, node, cards in until(logged, 240, f"the processes of {run}"):
        found.setdefault(role, set()).add(f"{node} {cards}")
    folder, training = lab.shared / run.partition("-")[0], found["learner"] | found.get("critic", set())
    until(lambda: {file.name for file in folder.iterdir()} == training, 60, "the cards that they see")
    return found


def leased(lab, names=CARDS):
    tables = {name: Path(f"/proc/{lab[name].pid}/net/unix").read_text() for name in names}
    return {
        f"{name} {index}"
        for name in names
        for index in range(len(CARDS[name]))
        if f"@clusterctl/card/{leases.key(vendors.gpu_uuid(index))}" in tables[name]
    }


def end(lab, *names):
    for name in names:
        (lab.shared / name / "end").touch()
    until(lambda: not leased(lab), 120, "the end of all leases")
    for name in names:
        for file in (lab.shared / name).iterdir():
            file.unlink()


def test_up_says_that_a_node_has_unlike_gpus_and_plan_knows_them(lab):
    said = " ".join(lab.said_by_up.split())
    assert "n1: its GPUs are not alike (0,2: Tesla T4; 1: NVIDIA A100-SXM4-80GB)" in said
    refusal = lab.run("plan", write(lab, "typo", placement={"on": {"learners": "H100"}}), code=2).stderr
    assert "the models are Tesla T4, NVIDIA A100-SXM4-80GB, NVIDIA GeForce RTX 5090" in " ".join(
        refusal.split()
    )


def test_init_writes_the_models_for_a_plan_offline(lab):
    lab.run("init", *CARDS, "-i", "found.toml")
    nodes = tomllib.loads((lab.home / "found.toml").read_text())["nodes"]
    assert nodes["n3"]["gpu_models"] == [{"name": A100.name, "capability": 8.0}]
    job = write(lab, "offline", model={"path": "/mnt/shared/model"})  # offline, no node's model can be read
    live, offline = (lab.json("plan", job, *more) for more in ([], ["--offline", "-i", "found.toml"]))
    assert offline["groups"] == live["groups"] and live["groups"][1]["sites"] == ["n2"]


def test_by_default_the_largest_set_learns_and_the_rest_sample(lab):
    found = roles(lab, submit(lab, "default"), 8)
    assert found == {"learner": {"n2 0", "n2 1", "n2 2", "n2 3"}, "sampler": {"n1 0", "n1 1", "n1 2", "n3 0"}}
    assert leased(lab) == found["learner"] | found["sampler"]
    end(lab, "default")


def test_a_job_waits_for_its_own_gpus_and_other_jobs_get_the_rest(lab):
    on = {"learners": ["gpu=A100", "rack=a"], "engines": ["T4"], "critics": ["n3"]}
    first = submit(lab, "first", placement={"on": on, "engines": 1})
    assert roles(lab, first, 3) == {"learner": {"n1 1"}, "sampler": {"n1 0"}, "critic": {"n3 0"}}
    assert leased(lab) == {"n1 0", "n1 1", "n3 0"}

    layout = {"on": {"learners": "A100"}, "mode": "shared"}
    assert lab.json("plan", write(lab, "planned", placement=layout))["busy"]
    assert not lab.json("plan", "planned.toml", "--set", "placement.on.learners=n2")["busy"]
    second = submit(lab, "second", placement=layout)
    until((lab.run_dir(second) / "state.json").exists, 120, "the second job")
    message = await_message(lab, "ada", second, "in use by")
    assert (
        message
        == f"waits for 2 GPU and 2 CPU on n1:{A100.name}, n3: in use by {first} (n1: GPU 1; n3: GPU 0)"
    )

    command = {"engine": "command", "command": "echo has $CUDA_VISIBLE_DEVICES", "needs": {"gpus": 1}}
    lab.write("other.toml", command | {"per_worker": True})
    assert "has 2\n" in (lab.run_dir(lab.json("submit", "other.toml")["id"]) / "log.txt").read_text()
    until(lambda: leased(lab) == {"n1 0", "n1 1", "n3 0"}, 60, "no lease but the first job's")

    (lab.shared / "first/end").touch()
    assert roles(lab, second, 2) == {"learner": {"n1 1", "n3 0"}}
    until(lambda: leased(lab) == {"n1 1", "n3 0"}, 60, "no lease but the second job's")
    end(lab, "second")

    again = lab.json("submit", "--like", second, "--no-wait", "--force")["id"]
    assert json.loads((lab.run_dir(second) / "job.json").read_text())["asked"]["placement"]["on"] == {
        "learners": ["A100"]
    }
    assert roles(lab, again, 2) == {"learner": {"n1 1", "n3 0"}} and leased(lab) == {"n1 1", "n3 0"}
    end(lab, "second")


def test_a_driver_gets_its_gpu_from_ray_and_an_engine_two_like_ones(lab):
    layout = {"on": {"learners": "A100", "engines": "n1"}, "learners": 1, "engines": 1, "tensor_parallel": 2}
    driver = {"gpus": 1, "labels": {"rack": "b"}}
    run = submit(lab, "driver", placement=layout, driver=driver, rollout={"backend": "auto"})
    folder = lab.shared / "driver"
    until(
        lambda: {file.name for file in folder.iterdir()} == {"n3 0", "n1 1"},
        240,
        f"the driver and the learner of {run}",
    )
    assert leased(lab) == {"n1 0", "n1 1", "n1 2", "n3 0"}
    end(lab, "driver")


def test_a_run_on_cpus_trains_on_the_named_nodes_and_resumes_there(lab):
    layout = {"device": "cpu", "cpus": 1, "on": {"learners": ["rack=b"], "engines": ["n2"]}}
    lab.write("cpus.toml", merged(lab.task, {"placement": layout, "train": {"steps": 1}}))
    run = lab.json("submit", "cpus.toml")["id"]
    assert lab.json("submit", "--resume", run, "--set", "train.steps=2")["status"] == "SUCCEEDED"
    found = re.findall(r"(\w+) \d+ is on (n\d)", (lab.run_dir(run) / "log.txt").read_text())
    assert found == [("learner", "n3"), ("sampler", "n2")] * 2
    metrics = [*map(json.loads, (lab.run_dir(run) / "metrics.jsonl").read_text().splitlines())]
    assert [line["step"] for line in metrics] == [1, 2] and all(
        line["rollout/gap"] < 1e-4 for line in metrics
    )
    assert not leased(lab)


def test_a_run_shrinks_within_its_selector(lab):
    """It loses a node, so it comes last. n1 has GPUs to spare all the while, which do not match."""
    layout = {"on": {"learners": ["n2", "n3"]}, "mode": "shared", "timeout": 15}
    run = submit(lab, "shrinks", placement=layout, recovery={"shrink": True}, train={"batch": 16})
    assert roles(lab, run, 4) == {"learner": {"n2 0", "n2 1", "n2 2", "n2 3"}}
    log = lab.run_dir(run) / "log.txt"
    lab["n2"].power_off()
    until(lambda: "learner 0 is on n3" in log.read_text(), 240, "the smaller layout")
    assert "so the run shrinks, with the same batch: learners 4 -> 1" in log.read_text()
    assert leased(lab, ["n1", "n3"]) == {"n3 0"}


def test_on_a_cluster_started_by_hand_the_inventory_names_nodes_and_models(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    prepare(lab)
    plain_ray(n1, "--head --dashboard-host=0.0.0.0 --num-gpus=2", "disabled")
    plain_ray(n2, f"--address={n1.ip}:6379 --num-gpus=1", "disabled")
    nodes = {
        name: {"prestarted": True, "ip": node.ip, "gpu_models": [{"name": card.name}]}
        for name, node, card in (("old", n1, T4), ("new", n2, A100))
    }
    lab.write("inventory.toml", {"cluster": {"address": f"http://{n1.ssh_ip}:8265"}, "nodes": nodes})
    run = submit(lab, "by_hand", placement={"on": {"learners": "A100", "engines": "old"}})

    def logged():
        found = re.findall(r"(\w+) \d+ is on (n\d) \S+, GPU (\d)", lab.run("logs", run, code=None).stdout)
        return len(found) == 3 and found

    found = until(logged, 240, "the processes")
    assert sorted(found) == [("learner", "n2", "0"), ("sampler", "n1", "0"), ("sampler", "n1", "1")]
