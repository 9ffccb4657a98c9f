"""Command jobs on a real cluster with logical GPUs: the driver, ranks, and plans against what is free."""

import json
import zipfile

import pytest

from tests.control.engines.kit import JOB, QWEN
from tests.lab import REPO
from tests.lab.machine import until

WHERE = 'hostname; echo "gpus=$CUDA_VISIBLE_DEVICES from=$VERL_DRIVER_RESOURCES"; '
WHERE += "hostname > $CLUSTERCTL_RUN_DIR/where"
RANK = """import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank()))
names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "CUDA_VISIBLE_DEVICES")
print(os.uname().nodename, *(os.environ[name] for name in names), total.item())
dist.destroy_process_group()  # or a thread of Gloo's may abort the exit
"""


@pytest.fixture(scope="module")
def cluster(make_module_lab):
    lab = make_module_lab(2)
    second = {"gpus": 2, "cpus": 4, "resources": {"driver": 1}, "labels": {"rack": "b"}}
    lab.inventory(nodes={"n1": {"gpus": 1}, "n2": second})
    lab.run("up")
    return lab


def submit(lab, command, *options, code=0, **keys):
    lab.write("job.toml", {"engine": "command", "command": command} | keys)
    run = lab.json("submit", "job.toml", *options, code=code, env={"KEY": "123456789"})
    return run, lab.run_dir(run.get("id", ""))


def test_the_driver_lands_on_the_node_that_has_its_resource(cluster):
    env = {"VERL_DRIVER_RESOURCES": '{"driver": 1}', "VERL_DRIVER_NUM_GPUS": "2"}
    _, folder = submit(cluster, WHERE, env=env)
    assert (folder / "log.txt").read_text() == "n2\ngpus=0,1 from=\n"
    assert (folder / "where").read_text() == "n2\n"
    assert not list(cluster["n2"].home.glob(".clusterctl/lab/runs/*"))


def test_a_placed_driver_reaches_ray_with_the_jobs_files_and_its_status_comes_back(cluster):
    cluster.write("src/note.txt", "shipped")
    task = "ray.get(ray.remote(lambda: open('note.txt').read()).remote())"
    command = f'hostname; echo ${{#KEY}}; python -c "import ray; print({task})" 2>/dev/null; exit 7'
    keys = {"driver": {"labels": {"rack": "b"}}, "working_dir": "src", "secrets": ["KEY"]}
    run, folder = submit(cluster, command, code=1, **keys)
    assert (folder / "log.txt").read_text() == "n2\n9\nshipped\n" and "status 7" in run["message"]


def test_a_resume_keeps_what_an_earlier_driver_left_and_checks_its_job(cluster):
    run, folder = submit(cluster, "true")
    left = f".clusterctl/lab/runs/{run['id']}"
    cluster["n2"].sh(f"mkdir -p {left} && cd {left} && touch stop saved")
    cluster.write("src/new.txt", "")
    command = "command=test ! -e $CLUSTERCTL_RUN_DIR/stop && test -e new.txt"
    settings = ["--set", "driver.labels.rack=b", "--set", "working_dir=src", "--set", command]
    assert cluster.json("submit", "--resume", run["id"], *settings)["status"] == "SUCCEEDED"
    assert (folder / "saved").exists()
    cluster.write("other.toml", JOB)
    assert "the engine command" in cluster.run("submit", "other.toml", "--resume", run["id"], code=2).stderr


def test_ranks_find_each_other_across_nodes(cluster):
    cluster.write("src/rank.py", RANK)
    keys = {"needs": {"workers": 3, "gpus": 1}, "per_worker": True, "working_dir": "src"}
    _, folder = submit(cluster, "python rank.py 2>/dev/null", **keys)
    lines = [line for line in (folder / "log.txt").read_text().splitlines() if line.startswith("n")]
    assert sorted(lines) in (
        ["n1 0 0 1 0 0 3", f"n2 1 0 2 1 {gpus} 3", f"n2 2 1 2 1 {gpus} 3"] for gpus in ("0,1", "1,0")
    )


def test_a_failed_rank_ends_the_others(cluster):
    keys = {"needs": {"workers": 3, "gpus": 1}, "per_worker": True}
    run, _ = submit(cluster, "[ $RANK != 1 ] || exit 3; sleep 1234", code=1, **keys)
    assert "rank 1 ended with status 3" in run["message"]
    until(lambda: all("sleep 1234" not in str(node.processes()) for node in cluster.hosts.values()))


def test_busy_now_is_not_never_and_stop_reaches_every_rank(cluster):
    keys = {"needs": {"workers": 2, "gpus": 1}, "per_worker": True}
    run, folder = submit(
        cluster, "trap 'echo bye; exit' TERM; echo up; sleep 600 & wait", "--no-wait", **keys
    )
    until(lambda: (folder / "log.txt").exists() and (folder / "log.txt").read_text().count("up") == 2)
    assert [cluster.json("plan", "job.toml")[key] for key in ("fits", "busy")] == [True, True]
    assert cluster.json("plan", "job.toml", "--set", "needs.workers=1")["busy"] is False
    assert cluster.json("plan", "job.toml", "--set", "needs.workers=4", code=2)["fits"] is False
    assert cluster.json("stop", run["id"])["status"] == "STOPPED"
    assert (folder / "log.txt").read_text().count("bye") == 2


def test_submit_plans_first_unless_forced(cluster):
    refusal, _ = submit(cluster, "true", code=2, needs={"workers": 4, "gpus": 1})
    assert "--set needs.workers=3" in refusal["error"]
    assert cluster.json("submit", "job.toml", "--force")["status"] == "SUCCEEDED"


def test_a_default_actor_needs_no_free_cpu(cluster):
    """The plan counts none for the controllers of OpenRLHF and verl."""
    hold = "g = ray.util.placement_group([{'CPU': 1}] * 6); assert g.wait(60)"
    start = "ray.get(ray.remote(type('A', (), {})).remote().__ray_ready__.remote(), timeout=30)"
    assert submit(cluster, f'python -c "import ray; {hold}; {start}"')[0]["status"] == "SUCCEEDED"


def test_a_trainer_that_the_runtime_lacks_is_refused(cluster):
    cluster.write("verl.toml", JOB | {"engine": "verl"})
    assert "the cluster's runtime has no verl" in cluster.run("submit", "verl.toml", code=2).stderr


def test_checkpoints_are_held_against_the_free_disk(cluster):
    def plan(layers, code):
        cluster.write("model/config.json", json.dumps(QWEN["0.5B"] | {"num_hidden_layers": layers}))
        return cluster.json("plan", "ppo.toml", code=code)

    cluster.write("ppo.toml", JOB | {"model": {"path": "./model"}, "algorithm": {"advantage": "grpo"}})
    small, large = plan(1, code=0), plan(100_000, code=2)
    free = int(cluster["n1"].sh("df -B1 --output=avail . | tail -1").stdout)
    assert small["disk"]["needed"] < small["disk"]["free"] == pytest.approx(free, rel=0.1)
    assert ["larger disk" in str(found["problems"]) for found in (small, large)] == [False, True]
    assert not large["fits"]


@pytest.mark.slow
def test_pip_installs_for_one_job(cluster):
    with zipfile.ZipFile(cluster.shared / "own-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own.py", "print('imported')")
        wheel.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\n")
        wheel.writestr(
            "own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("own-1.dist-info/RECORD", "")
    cluster.write("requirements.txt", "--no-index\n/mnt/shared/own-1-py3-none-any.whl\n")
    _, folder = submit(cluster, "python -c 'import own'", pip="requirements.txt")
    assert (folder / "log.txt").read_text() == "imported\n"
    submit(cluster, "python -c 'import own'", code=1)


@pytest.mark.slow
def test_the_built_in_trainer_runs_and_resumes_with_its_driver_on_another_node(cluster):
    from tests.trainer import tiny

    job = tiny.save_task(cluster.shared, "/mnt/shared") | {"driver": {"resources": {"driver": 1}}}
    job |= {"placement": {"device": "cpu", "learners": 1, "cpus": 1}, "checkpoint": {"every": 1}}
    cluster.write("ppo.toml", job)
    run = cluster.json("submit", "ppo.toml", "--set", "train.steps=2")
    cluster.run("submit", "--resume", run["id"], "--set", "train.steps=3")
    folder = cluster.run_dir(run["id"])
    assert [json.loads(line)["step"] for line in (folder / "metrics.jsonl").open()] == [1, 2, 3]
    assert (folder / "model/config.json").exists() and len(list(folder.glob("checkpoints/step-*"))) == 1


@pytest.mark.slow
def test_the_ray_train_example_recovers_from_a_killed_worker(make_lab):
    from tests.trainer import tiny

    lab = make_lab(2)
    lab.inventory(cluster={"storage": "/mnt/shared"}, nodes={"n1": {"cpus": 1}, "n2": {"cpus": 1}})
    tiny.save_task(lab.shared)  # for its model, which it makes readable
    (lab.shared / "texts.jsonl").write_text('{"text": "a b c d e f"}\n{"text": "g h i j"}\n')
    lab.run("up")
    options = "--model /mnt/shared/model --data /mnt/shared/texts.jsonl --steps 300 --save-every 50 --lr 1e-3"
    settings = ["needs.gpus=0", "needs.workers=2", "needs.cpus=1", f"command=python train.py {options}"]
    job = REPO / "examples/ray-train/job.toml"
    run = lab.json("submit", job, "--no-wait", *(word for text in settings for word in ("--set", text)))
    folder = lab.shared / "clusterctl-ada/runs" / run["id"]
    until(
        lambda: (
            (folder / "metrics.jsonl").exists() and '"step": 120,' in (folder / "metrics.jsonl").read_text()
        ),
        300,
    )
    [worker] = lab["n2"].sh("ps -o pid=,args= -u ada | grep '[r]ay::RayTrainWorker'").stdout.splitlines()
    lab["n2"].sh(f"kill -9 {worker.split()[0]}")
    log = lab.run("logs", run["id"], "-f").stdout
    assert lab.json("jobs")["jobs"][0]["status"] == "SUCCEEDED" and "goes on from step" in log, log
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
    assert [row["step"] for row in rows] == list(range(1, 301)) and rows[-1]["loss"] < rows[0]["loss"] / 2
    ranked = sorted(range(50, 301, 50), key=lambda end: sum(row["loss"] for row in rows[end - 50 : end]))
    kept = {int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")}
    assert kept == {*ranked[:3], 300}  # Ray keeps the latest too
    assert list(folder.glob("tensorboard/*tfevents*")) and (folder / "model/model.safetensors").exists()
