"""What the tests of plans and engines share."""

import copy
import json
import os
import shlex
import subprocess
from pathlib import Path

import tomlkit

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.convert.scripts import launch, planning
from clusterctl.control.jobs import load
from clusterctl.control.plan import capacity
from clusterctl.control.plan import planner as plan
from tests.lab.lab import CONTROL, merged

COMMAND = {"engine": "command", "command": "true"}
JOB = {
    "model": {"path": "org/model"},
    "data": {"train": "org/prompts"},
    "reward": {"rule": "math"},
    "rollout": {"prompts": 64, "samples": 4},
}


def qwen(hidden, layers, heads, kv_heads, inner, vocabulary, tied):
    return {
        "model_type": "qwen2",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


QWEN = {
    "0.5B": qwen(896, 24, 14, 2, 4864, 151936, True),
    "1.5B": qwen(1536, 28, 12, 2, 8960, 151936, True),
    "7B": qwen(3584, 28, 28, 4, 18944, 152064, False),
}


def model_folder(folder, size):
    (folder / size).mkdir(exist_ok=True)
    (folder / size / "config.json").write_text(json.dumps(QWEN[size]))
    return str(folder / size)


def inventory(*nodes, **tables):
    """A node is its number of 80 GiB GPUs, or its table."""
    usual = {"cpus": 64, "gpu_memory": "80GiB"}
    listed = [usual | (node if isinstance(node, dict) else {"gpus": node}) for node in nodes]
    named = {f"n{number}": node for number, node in enumerate(listed, 1)}
    return merged({"cluster": {"storage": "/shared"}, "nodes": named}, tables)


def capacity_of(cluster):
    return capacity.declared(Inventory.model_validate(cluster))


def planned(cluster, job=JOB, folder=Path("/nonexistent"), settings=(), **changes):
    document = copy.deepcopy(merged(job, changes))
    return plan.for_job(load.make(document, settings, folder, "job.toml", ship=False), capacity_of(cluster))


def advised(plan):
    return shlex.split(plan.advice)[1::2]


def script_plan(cluster, folder, text, settings=()):
    (folder / "run.sh").write_text(text)
    return planning.plan(launch.read(folder / "run.sh", settings), capacity_of(cluster), online=False)


def box_script(policy, critic, engines, model="Qwen/Qwen2.5-Math-7B", hosts=1):
    """A launch of simpleRL-reason's trainer, with the batch sizes of its recipe."""
    return f"""#!/bin/bash
GPUS={policy}  # for the policy and its reference
ray job submit --address=http://127.0.0.1:8265 --runtime-env-json='{{"pip": ["ray==2.12.0"]}}' -- \\
  python3 openrlhf/cli/train_ppo_ray_box.py --pretrain {model} --prompt_data org/math --colocate_actor_ref \\
  --actor_num_nodes {hosts} --actor_num_gpus_per_node $GPUS \\
  --ref_num_nodes {hosts} --ref_num_gpus_per_node "${{GPUS}}" \\
  --critic_num_nodes 1 --critic_num_gpus_per_node {critic} \\
  --reward_num_nodes 0 --reward_num_gpus_per_node 0 \\
  --vllm_num_engines {engines} --rollout_batch_size 1024 --n_samples_per_prompt 8 --train_batch_size 128 \\
  --micro_train_batch_size 2 --prompt_max_len 1024 --generate_max_len 3000 --zero_stage 3 --bf16 \\
  --gradient_checkpointing --use_wandb hunter2hunter2
"""


def run(folder, *arguments, code=0, env=None, **files):
    """The installed command, in `folder`, with no model cache. `files` are written there as NAME.toml."""
    for name, document in files.items():
        (folder / f"{name}.toml").write_text(tomlkit.dumps(document))
    variables = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HOME": str(folder)} | (env or {})
    command = [CONTROL / "bin/clusterctl", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done
