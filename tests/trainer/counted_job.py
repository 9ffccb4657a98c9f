"""A GRPO job of 8 passes an update on two learners, whose reward counts the bytes between the nodes."""

import safetensors.torch

from tests.lab import wire
from tests.lab.lab import merged
from tests.trainer import tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "initializer_range": 0.02, "attention_dropout": 0.0}
PROMPTS, SAMPLES, PASSES, LEARNERS = 8, 4, 8, 2


def save(lab, layers=2):
    """Returns the job, and its model's number of parameters."""
    task = tiny.save_task(lab.shared, "/mnt/shared")
    model = tiny.save_model(lab.shared / "model", **SHAPE, num_hidden_layers=layers)
    (model / "model.safetensors").chmod(0o644)
    (lab.shared / "reward.py").write_text(wire.COUNTING_REWARD)
    job = {
        "model": task["model"],
        "data": {"train": task["data"]["train"], "max_prompt_tokens": 16},
        "reward": task["reward"],
        "algorithm": {"advantage": "grpo"},
        "rollout": {"prompts": PROMPTS, "samples": SAMPLES, "max_new_tokens": 6},
        "train": {"steps": 6, "micro_batch": PROMPTS * SAMPLES // LEARNERS // PASSES},
        "checkpoint": {"every": 0},
    }
    return job, sum(tensor.numel() for tensor in weights(model).values())


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def submit(lab, job, name):
    """Runs the job as NAME.toml, and returns its folder."""
    lab.write(f"{name}.toml", merged(job, {"env": {"WIRE_LOG": f"/mnt/shared/{name}.wire"}}))
    return lab.run_dir(lab.json("submit", f"{name}.toml")["id"])


def run(lab, job, name):
    """Returns the job's mean step, and its folder."""
    folder = submit(lab, job, name)
    return wire.mean_step(lab.shared / f"{name}.wire", PROMPTS * SAMPLES), folder
