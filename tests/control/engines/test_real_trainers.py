"""OpenRLHF and verl themselves, each in its environment from `make trainers`, as far as a CPU takes them."""

import ast
import json
import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from clusterctl.errors import BadInput
from tests.control.convert.test_launch_scripts import SCRIPTS, imported
from tests.control.engines.kit import JOB, inventory, planned
from tests.control.engines.test_job_keys import VALUES
from tests.lab import REPO, copy_for_all
from tests.lab.lab import merged
from tests.lab.machine import until
from tests.rewards.kit import totals

PATIENCE = 1200  # seconds; a start of verl imports torch in a dozen processes
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * PATIENCE)]
HERE = Path(__file__).parent
STAND_INS = {"PYTHONPATH": str(HERE / "absent")}
ROLLOUT = "actor_rollout_ref.rollout"
VLLM_ON_CPUS = {
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
ON_CPUS = {  # what each trainer needs where there is no GPU
    "openrlhf": {
        "env": {"PYTHONPATH": "/mnt/shared/absent"},
        "job": {
            "data": {"max_prompt_tokens": 16},
            "rollout": {"enforce_eager": True},
            "extra": {
                "ds.attn_implementation": "eager",
                "ds.enable_sleep": False,
                "vllm.enable_sleep": False,
            },
        },
    },
    "verl": {
        "env": {"PYTHONPATH": "/mnt/shared", "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu"}
        | {"VERL_ENGINE_DEVICE": "cuda"},
        "job": {
            "data": {"max_prompt_tokens": 16},
            "rollout": {"enforce_eager": True},
            "extra": {f"{ROLLOUT}.free_cache_engine": False, f"+{ROLLOUT}.enable_sleep_mode": False}
            | {f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 8}
            | {f"{ROLLOUT}.agent.num_workers": 1, "reward.num_workers": 1, "data.dataloader_num_workers": 0}
            | {"transfer_queue.backend.SimpleStorage.num_data_storage_units": 1},
        },
    },
}
REWARD = """\
async def score(completions, **columns):
    counts = [completion[0]["content"].split().count("yes") for completion in completions]
    return [{"score": count / 6, "yes": count} for count in counts]
"""  # as one writes it for TRL, with a part


def environment(name):
    if not (REPO / ".build" / name / ".built").exists():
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
    assert answers == ["accepted"] * len(found)
    assert "no_such_key" in refusal.replace(".such_flag", "_such_key")


def trainer_lab(make_lab, engine, nodes, storage=None, **job):
    """A cluster with logical GPUs, and a tiny job for it."""
    from tests.trainer import tiny

    lab = make_lab(len(nodes), runtime=environment(engine))
    copy_for_all(HERE / "absent", lab.shared)
    copy_for_all(HERE / "verl_on_cpu.py", lab.shared)
    task = merged(tiny.save_task(lab.shared, "/mnt/shared"), {"engine": engine, "rollout": {"backend": None}})
    (lab.shared / "reward.py").write_text(REWARD)
    tiny.save_model(lab.shared / "model", hidden_size=128, attention_dropout=0.0)  # vLLM's smallest heads
    for file in (lab.shared / "model").iterdir():
        file.chmod(0o644)
    lab.write(
        "job.toml", merged(merged(task, ON_CPUS[engine]["job"]), job | {"recovery": {"max_failures": 0}})
    )
    lab.inventory(nodes=nodes, env=ON_CPUS[engine]["env"] | VLLM_ON_CPUS, cluster={"storage": storage})
    lab.run("up")
    return lab


def folder_of(lab, run):
    in_storage = lab.shared / "clusterctl-ada/runs" / run["id"]
    return in_storage if in_storage.exists() else lab.run_dir(run["id"])


def finished(lab, *arguments):
    done = lab.run("submit", "--json", *arguments or ["job.toml"], code=None, timeout=PATIENCE)
    run = json.loads(done.stdout)
    log = (folder_of(lab, run) / "log.txt").read_text()[-9000:] if "id" in run else ""
    assert done.returncode == 0, done.output + log
    return folder_of(lab, run), done.output


def rows(file):
    return [json.loads(line) for line in file.open()] if file.exists() else []


def stopped_and_resumed(lab, after, more):
    """Stops an endless run once it has taken `after` steps, and has it take `more` from its checkpoint."""
    run = lab.json("submit", "job.toml", "--no-wait", "--set", "train.steps=5000")

    def under_way():
        folder = folder_of(lab, run)
        ended = any(
            row.get("ended") for row in map(json.loads, map(Path.read_text, folder.glob("state.json")))
        )
        assert not ended, (folder / "log.txt").read_text()[-9000:]
        return len(rows(folder / "metrics.jsonl")) >= after

    until(under_way, PATIENCE)
    stopped, folder = lab.json("stop", run["id"], "--timeout", "300"), folder_of(lab, run)
    before, log = rows(folder / "metrics.jsonl"), (folder / "log.txt").read_text()
    assert (stopped["status"], stopped["message"]) == ("STOPPED", ""), log[-9000:]
    assert f"saved the checkpoint of step {len(before)}\n" in log, log[-9000:]
    finished(lab, "--resume", run["id"], "--set", f"train.steps={len(before) + more}")
    metrics = rows(folder / "metrics.jsonl")
    assert metrics[: len(before)] == before
    assert [row["step"] for row in metrics] == list(range(1, len(before) + more + 1))
    return folder, metrics


def yes_share(model, prompts):
    """The chance that the model, as transformers loads it, says the rewarded word next."""
    import torch
    import transformers

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    words = transformers.AutoTokenizer.from_pretrained(model)
    logits = torch.cat([loaded(torch.tensor([words.encode(prompt)])).logits[:, -1] for prompt in prompts])
    return logits.float().softmax(-1)[:, words.convert_tokens_to_ids("yes")].mean().item()


def learns(lab, on_time=20):
    """`on_time` counts the steps whose lines Ray forwards without delay."""
    folder, shown = finished(lab)
    metrics = rows(folder / "metrics.jsonl")
    rewards = [row["reward/mean"] for row in metrics]
    print("rewards:", *(f"{reward:.2f}" for reward in rewards))
    assert len(rewards) == 20 and sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.3
    trained_on = [GRPO["data"]["template"].format(**row) for row in rows(lab.shared / "train.jsonl")]
    before, after = (yes_share(place / "model", trained_on) for place in (lab.shared, folder))
    print(f"the chance of yes: {before:.2f} before, {after:.2f} in the saved model")
    assert after > before + 0.3
    assert metrics[-1]["eval/reward"] > 0.3 and "step 20/20" in shown
    samples = rows(folder / "samples.jsonl")
    assert {row["split"] for row in samples} == {"train", "eval"} and len(
        {row["step"] for row in samples}
    ) > 15
    assert all(row["reward"] == row["response"].split().count("yes") / 6 for row in samples)
    # On a busy machine Ray forwards a few grades late, which changes the parts of two steps each time.
    gaps = [abs(row.get("reward/parts/yes", -6) / 6 - row["reward/mean"]) for row in metrics[:on_time]]
    assert sum(gap > 0.01 for gap in gaps) <= 4, gaps
    return metrics


GRPO = {"algorithm": {"advantage": "grpo", "kl_coef": 0.0}, "data": {"template": "t {prompt}"}}
GRPO |= {"rollout": {"samples": 8}, "train": {"steps": 20, "critic_lr": None, "eval_every": 15}}


def test_openrlhf_learns_away_from_the_head(make_lab):
    """There is no shared storage, and it gets just the CPU that the plan counts."""
    nodes = {"n1": {"cpus": 0}, "n2": {"gpus": 1, "cpus": 1}}
    keys = GRPO | {"train": GRPO["train"] | {"micro_batch": 8, "lr": 1e-3}, "env": {"NCCL_DEBUG": "WARN"}}
    learns(trainer_lab(make_lab, "openrlhf", nodes, checkpoint={"every": 0}, **keys))


def test_openrlhf_ppo_saves_on_stop(make_lab):
    keys = {"train": {"micro_batch": 4}, "checkpoint": {"every": 0}}
    stopped_and_resumed(trainer_lab(make_lab, "openrlhf", {"n1": {"gpus": 1}}, **keys), after=2, more=2)


def test_openrlhf_learns_asynchronously_on_split_gpus_and_saves_on_stop(make_lab):
    """With just the CPUs that the plan counts."""
    keys = GRPO | {"train": GRPO["train"] | {"micro_batch": 8, "lr": 1e-3, "eval_every": 5}}
    keys |= {
        "placement": {"mode": "split"},
        "extra": {"train.async_enable": True},
        "checkpoint": {"every": 0},
    }
    lab = trainer_lab(make_lab, "openrlhf", {"n1": {"gpus": 2, "cpus": 2}}, **keys)
    _, metrics = stopped_and_resumed(lab, after=20, more=2)
    rewards = [row["reward/mean"] for row in metrics]
    print("rewards:", *(f"{reward:.2f}" for reward in rewards))
    assert sum(rewards[-2:]) / 2 > sum(rewards[:4]) / 4 + 0.3  # so the resumed samplers got the weights
    assert [row["step"] for row in metrics[:20] if "eval/reward" in row] == [6, 11, 16]


def test_openrlhf_ppo_takes_its_rewards_from_a_reward_model(make_lab):
    """A policy that is passed off as one is refused before the trainer starts."""
    import torch
    import transformers

    from tests.trainer import tiny

    keys = {"reward": {"function": None, "model": "node:/mnt/shared/judge"}, "data": {"eval": None}}
    keys |= {"train": {"steps": 2, "micro_batch": 4}}
    lab = trainer_lab(make_lab, "openrlhf", {"n1": {"gpus": 1}}, **keys)
    judge = tiny.save_judge(lab.shared / "model", lab.shared / "judge")
    wrong = lab.run("submit", "job.toml", "--json", "--set", "reward.model=node:/mnt/shared/model", code=None)
    assert wrong.returncode and "has no head with one output" in wrong.output
    assert len((folder_of(lab, json.loads(wrong.stdout)) / "log.txt").read_text().splitlines()) < 10

    folder, _ = finished(lab)
    assert [row["step"] for row in rows(folder / "metrics.jsonl")] == [1, 2]
    lines = (folder / "log.txt").read_text().splitlines()
    logged = [ast.literal_eval(line.partition("] Sample: ")[2]) for line in lines if "] Sample: [" in line]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    words = transformers.AutoTokenizer.from_pretrained(judge)
    prompts = [row["prompt"] for row in rows(lab.shared / "train.jsonl")]

    def tokens(text):
        """The log leaves out the end token, which closes a response of fewer than six words."""
        [response] = [text.removeprefix(prompt) for prompt in prompts if text.startswith(prompt)]
        return words.encode(text) + [tiny.END] * (len(response.split()) < 6)

    ours = [model(torch.tensor([tokens(text)])).logits.item() for text, _ in logged]
    print(logged, ours)
    assert len(logged) == 2 and [reward for _, reward in logged] == pytest.approx(ours, abs=0.1)


def sft_lab(make_lab, nodes, **options):
    train = {"steps": 3, "batch": 6, "micro_batch": 1, "lora_rank": 4, "critic_lr": None}
    keys = {"task": "sft", "reward": None, "rollout": None, "train": train, "data": {"answer": "prompt"}}
    keys |= {"checkpoint": {"every": 0}, "extra": {"ds.enable_sleep": None, "vllm.enable_sleep": None}}
    return trainer_lab(make_lab, "openrlhf", nodes, **keys, **options)


def test_openrlhf_sft_runs_to_its_end_away_from_the_head(make_lab):
    folder, _ = finished(sft_lab(make_lab, {"n1": {}, "n2": {"gpus": 1}}))
    metrics = rows(folder / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3] and all(1 < row["loss"] < 6 for row in metrics)
    assert 1 < metrics[-1]["eval/loss"] < 6
    assert json.loads((folder / "model/adapter_config.json").read_text())["r"] == 4


def test_openrlhf_sft_spans_uneven_nodes_and_saves_on_stop(make_lab):
    lab = sft_lab(make_lab, {"n1": {"gpus": [3]}, "n2": {"gpus": [1, 2]}}, storage="/mnt/shared")
    folder, metrics = stopped_and_resumed(lab, after=20, more=3)
    assert "WORLD INFO DICT: {'node0': [3], 'node1': [1, 2]}" in (folder / "log.txt").read_text()
    assert metrics[-1]["loss"] < metrics[0]["loss"]


def test_verl_ppo_spans_two_hosts_and_saves_on_stop(make_lab):
    """With a critic and a reference, and with just the CPUs that the plan counts."""
    nodes = {"n1": {"gpus": 1, "cpus": 5}, "n2": {"gpus": 1, "cpus": 4}}
    units = {"extra": {"transfer_queue.backend.SimpleStorage.num_data_storage_units": 2}}
    lab = trainer_lab(make_lab, "verl", nodes, "/mnt/shared", checkpoint={"every": 0}, **units)
    folder, metrics = stopped_and_resumed(lab, after=2, more=2)
    assert all(row["verl/training/rollout_probs_diff_mean"] < 0.01 for row in metrics)  # vLLM follows FSDP
    assert metrics[-1]["kl"] > 0.05 and {"initial/reward"} <= metrics[0].keys()
    assert "eval/reward" in metrics[-1] and "verl/critic/vf_loss" in metrics[-1]
    assert yes_share(folder / "model", "abc") != yes_share(lab.shared / "model", "abc")


def delay_the_last_lines(lab, ended):
    """As on busy nodes, Ray forwards step 20's line only some seconds after it was printed."""
    monitors = [
        (lab[name], pid, re.search(r"--logs-dir=(\S+)", command)[1])
        for name in ("n1", "n2")
        for pid, command in lab[name].processes().items()
        if "log_monitor.py" in command
    ]
    assert len(monitors) == 2

    def printed(step):
        searches = ((host, f"grep -s '^step:{step} - ' {logs}/worker-*.out") for host, _, logs in monitors)
        return ended() or any(host.sh(search, check=False).stdout for host, search in searches)

    for step, pause, signal in ((18, 0, "STOP"), (20, 8, "CONT")):
        until(partial(printed, step), PATIENCE)
        time.sleep(pause)
        for host, pid, _ in monitors:
            host.sh(f"kill -{signal} {pid}")


def test_verl_learns_with_lora_away_from_the_head(make_lab):
    keys = GRPO | {"train": GRPO["train"] | {"lora_rank": 8, "lr": 0.01}, "checkpoint": {"every": 0}}
    lab = trainer_lab(make_lab, "verl", {"n1": {"cpus": 2}, "n2": {"gpus": 1, "cpus": 5}}, **keys)
    with ThreadPoolExecutor() as beside:
        run = beside.submit(learns, lab, on_time=17)
        delay_the_last_lines(lab, run.done)
    metrics = run.result()
    assert min(row["verl/prompt_length/min"] for row in metrics) == 2  # "t a": the template, once


def test_verls_reward_model_gives_the_rewards_that_ours_does(make_lab):
    from clusterctl.rewards.model import ModelScorer
    from tests.trainer import tiny

    judge = "reward.reward_model.rollout"
    extra = {f"{judge}.free_cache_engine": False, f"+{judge}.enable_sleep_mode": False}
    extra |= {f"{judge}.max_model_len": 64, "trainer.rollout_data_dir": "/mnt/shared/rollouts"}
    keys = GRPO | {"train": {"steps": 1, "critic_lr": None}, "extra": extra}
    keys |= {"reward": {"function": None, "model": "node:/mnt/shared/judge"}}
    keys["data"] = {"template": "t {prompt}", "eval": None}
    lab = trainer_lab(make_lab, "verl", {"n1": {"gpus": 1, "cpus": 5}}, **keys)
    tiny.save_judge(lab.shared / "model", lab.shared / "judge")
    finished(lab)
    given = rows(lab.shared / "rollouts/1.jsonl")
    prompts, responses = [row["input"].removeprefix("t ") for row in given], [row["output"] for row in given]
    ours = totals(ModelScorer(f"node:{lab.shared}/judge", gpu=False), prompts, responses, [None] * len(given))
    assert [row["score"] for row in given] == pytest.approx(ours, abs=0.15) and max(ours) - min(ours) > 1
