"""OpenRLHF and verl themselves, each in its environment from `make trainers`, as far as a CPU takes them."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from clusterctl.engines.verl import AS_WRITTEN
from clusterctl.errors import BadInput
from tests.engines.kit import JOB, inventory, planned
from tests.engines.test_job_plans import VALUES
from tests.engines.test_launch_scripts import SCRIPTS, imported
from tests.lab import REPO
from tests.lab.lab import merged

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
STAND_INS = {"PYTHONPATH": str(HERE / "absent")}


def environment(name):
    if not (REPO / ".build" / name / ".ready").exists():
        pytest.skip("run `make trainers` first")
    return REPO / ".build" / name


def ask(name, script, folder, *arguments, env=None, **options):
    command = [environment(name) / "bin/python", HERE / script, *arguments]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)} | (env or {})
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


def commands(engine, model, folder):
    """Those of seeded random jobs that fit, and of the imported scripts. Every key is in some."""
    chance, jobs = random.Random(0), []
    keys = [(table, key, value) for table, values in VALUES.items() for key, value in values.items()]
    rewards = [{"rule": "math"}, {"model": model}, {"url": "http://scorer/score"}]
    for number in range(30):
        job = merged(JOB, {"data": {"eval": "org/prompts"} if number % 3 != 1 else {}, "reward": None})
        job |= {"engine": engine, "name": f"{number}", "reward": rewards[number % 3]}
        job["algorithm"] = {"advantage": chance.choice(["gae", "gae", "grpo", "dr_grpo", "reinforce++"])}
        if engine == "openrlhf" and number % 5 == 4:
            job = {"engine": engine, "task": "sft", "data": job["data"], "model": JOB["model"]}
        for table, key, value in [*keys[number::30], *chance.sample(keys, 12)]:
            try:
                if planned(inventory(8, 4), more := merged(job, {table: {key: value}})).fits:
                    job = more
            except BadInput:
                pass
        jobs.append(job)
    for name, text in SCRIPTS.items():
        if name != "sft" or engine == "openrlhf":
            jobs.append(imported(folder, text, engine).job)
    plans = [planned(inventory(8, 4), job, model={"path": f"node:{model}"}) for job in jobs]
    assert [plan.problems for plan in plans] == [[]] * len(jobs)
    return [[word.replace("{run}", "/a run's folder") for word in plan.demand.command] for plan in plans]


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
def test_the_real_entry_point_accepts_every_command(engine, tmp_path):
    from tests.trainer import tiny

    found = commands(engine, str(tiny.save_model(tmp_path / "model")), tmp_path)
    wrong = [*found[0], "--no.such_flag" if engine == "openrlhf" else "trainer.no_such_key=1"]
    env = STAND_INS if engine == "openrlhf" else {}
    *answers, refusal = json.loads(
        ask(engine, "ask_trainer.py", tmp_path, env=env, input=json.dumps([*found, wrong]))[-1]
    )
    for command, answer in zip(found, answers, strict=True):
        # verl's last check, of a LoRA rank, imports vLLM, which its environment here lacks.
        lora = engine == "verl" and any("lora_rank=" in word and not word.endswith("=0") for word in command)
        assert "vllm version None" in answer if lora else answer == "accepted", command
    assert "no_such_key" in refusal.replace(".such_flag", "_such_key")


def trainer_lab(make_lab, engine, nodes, **job):
    """A cluster with logical GPUs and no shared storage, and a tiny job for it."""
    from tests.trainer import tiny

    lab = make_lab(len(nodes), runtime=environment(engine))
    shutil.copytree(HERE / "absent", lab.shared / "absent")
    task = merged(tiny.save_task(lab.shared, "/mnt/shared"), {"engine": engine, "rollout": {"backend": None}})
    lab.write("job.toml", merged(task, job))
    env = {"PYTHONPATH": "/mnt/shared/absent"} if engine == "openrlhf" else {}
    lab.inventory(nodes=nodes, env=env | {"TORCHDYNAMO_DISABLE": "1"})
    lab.run("up")
    return lab


def finished(lab, *options, code=0):
    done = lab.run("submit", "job.toml", "--json", *options, code=None)
    run = json.loads(done.stdout)
    folder = lab.run_dir(run.get("id", ""))
    assert done.returncode == code, done.output + (
        (folder / "log.txt").read_text()[-9000:] if "id" in run else ""
    )
    return run, folder, done.output


def rows(file):
    return [json.loads(line) for line in file.open()]


def test_openrlhf_ppo_runs_to_its_end_with_stand_ins_for_cuda_and_vllm(make_lab):
    """Its one GPU is not on the head, and it gets just the CPU that the plan counts."""
    extra = {"ds.attn_implementation": "eager", "ds.enable_sleep": False}
    keys = {"train": {"steps": 2, "micro_batch": 4}, "algorithm": {"kl_coef": 0.0}, "extra": extra}
    nodes = {"n1": {"cpus": 0}, "n2": {"gpus": 1, "cpus": 1}}
    lab = trainer_lab(make_lab, "openrlhf", nodes, env={"NCCL_DEBUG": "WARN"}, **keys)
    _, folder, shown = finished(lab)
    metrics = rows(folder / "metrics.jsonl")
    assert [(row["step"], row["steps"], row["response/length"]) for row in metrics] == [(1, 2, 4), (2, 2, 4)]
    assert [metrics[0]["reward/mean"], metrics[1]["eval/reward"]] == pytest.approx([2 / 6] * 2)
    assert "step 2/2" in shown and (folder / "model/config.json").exists()


def test_openrlhf_sft_runs_to_its_end_with_a_stand_in_for_cuda(make_lab):
    train = {"steps": 3, "batch": 4, "micro_batch": 2, "lora_rank": 4, "critic_lr": None}
    keys = {"task": "sft", "reward": None, "rollout": None, "train": train, "data": {"answer": "prompt"}}
    nodes = {"n1": {}, "n2": {"gpus": 1}}
    _, folder, _ = finished(
        trainer_lab(make_lab, "openrlhf", nodes, extra={"ds.attn_implementation": "eager"}, **keys)
    )
    metrics = rows(folder / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3] and all(1 < row["loss"] < 6 for row in metrics)
    assert 1 < metrics[-1]["eval/loss"] < 6
    assert json.loads((folder / "model/adapter_config.json").read_text())["r"] == 4


def test_verl_takes_what_was_planned_and_reads_the_converted_job(make_lab, tmp_path):
    """It ends where its workers want CUDA. Its own code for the later steps then gets the converted files."""
    from clusterctl.bridge import logs

    extra = {"transfer_queue.backend.SimpleStorage.num_data_storage_units": 1}
    keys = {"algorithm": {"advantage": "grpo"}, "data": {"template": "t {prompt}"}, "extra": extra}
    lab = trainer_lab(make_lab, "verl", {"n1": {"gpus": 1, "cpus": 5}}, **keys)
    assert lab.json("plan", "job.toml")["cpus_needed"] == 5
    _, folder, _ = finished(lab, code=1)
    log = (folder / "log.txt").read_text()
    assert "train dataset size: 10" in log and "WorkerDict" in log, log[-9000:]

    reward = folder / "converted/reward.py"
    reward.write_text(reward.read_text().replace("/mnt/shared", str(lab.shared)))
    arguments = (folder / "converted", lab.shared / "model", AS_WRITTEN)
    *_, line, tokens = ask("verl", "ask_verl_data.py", tmp_path, *arguments, env={"PYTHONPATH": str(REPO)})
    assert json.loads(tokens) == [22, 13]  # "t k"
    assert logs.verl(line) == {"step": 1, "reward/mean": 0.5, "time/step": 2.5, "kl": 1e-5}
