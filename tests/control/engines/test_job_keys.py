"""A job's keys and its [extra] reach the trainer's command, or are refused."""

import pytest

from clusterctl.errors import BadInput
from tests.control.engines.kit import JOB, inventory, planned
from tests.lab.lab import merged


def test_a_flat_flag_in_extra_gets_its_new_name():
    [problem] = planned(inventory(8), engine="openrlhf", extra={"packing_samples": True}).problems
    assert problem.endswith("write extra.ds.packing_samples")


def test_openrlhf_saves_a_best_checkpoint_only_where_the_job_ranks_them():
    def kept(**checkpoint):
        plan = planned(inventory(8), engine="openrlhf", data={"eval": "org/prompts"}, checkpoint=checkpoint)
        return plan.demand.workload.checkpoints, "none" in plan.demand.command

    assert [kept(every=0), kept(every=5, keep=3)] == [(0, True), (4, False)]


def test_a_short_run_of_openrlhf_puts_no_limit_on_its_converted_evaluation_data():
    job = merged(JOB, {"engine": "openrlhf", "data": {"eval": "org/more"}, "train": {"steps": 1}})
    assert "--data.max_samples" not in planned(inventory(8), job).demand.command
    with pytest.raises(BadInput, match="set the same thing"):
        planned(inventory(8), job, extra={"data.max_samples": 8})


@pytest.mark.parametrize(
    ("engine", "changes", "words"),
    [
        ("verl", {"placement": {"mode": "split"}}, "placement.mode is 'split'"),
        ("verl", {"checkpoint": {"score": "kl"}}, "checkpoint.score has no equivalent"),
        ("verl", {"extra": {"custom_reward_function": {"path": "r.py"}}}, "accepted and ignored"),
        ("openrlhf", {"train": {"lora_rank": 8}}, "train.lora_rank is 8"),
        ("openrlhf", {"rollout": {"backend": "transformers"}}, "rollout.backend"),
        ("openrlhf", {"placement": {"mode": "split", "critics": 0}}, "placement.critics is 0"),
        ("openrlhf", {"train": {"lr": 0.1}, "extra": {"actor.adam.lr": 0.2}}, "set the same thing"),
        ("openrlhf", {"extra": {"logger.wandb.key": "abc123"}}, "secret on the command line"),
        ("openrlhf", {"extra": {"actor.num_nodes": "many"}}, "must be a whole number"),
        ("openrlhf", {"train": {"batch": 256}, "extra": {"train.batch_size": 128}}, "set the same thing"),
        ("verl", {"checkpoint": {"every": 5}, "extra": {"trainer.save_freq": -1}}, "set the same thing"),
        (
            "verl",
            {"algorithm": {"advantage": "gae"}, "extra": {"algorithm.adv_estimator": "rloo"}},
            "same thing",
        ),
        (
            "verl",
            {"placement": {"learners": 4}, "extra": {"trainer.n_gpus_per_node": 8}},
            "gives the policy 8",
        ),
        ("openrlhf", {"extra": {"train.agent_func_path": "a.py"}}, r"take the place of \[reward\]"),
        ("openrlhf", {"extra": {"data.prompt_dataset": "org/other"}}, "take the place of data.train"),
        ("verl", {"extra": {"++reward.custom_reward_function.path": "r.py"}}, r"place of \[reward\]"),
        ("verl", {"extra": {"data.val_files": ["a", "b"]}}, "take the place of data.eval"),
        ("openrlhf", {"data": {"eval": "org/more"}, "extra": {"train.async_enable": True}}, "eval_every"),
        ("builtin", {"extra": {"a": 1}}, "unknown key extra"),
        ("verl", {"task": "sft"}, 'use engine = "openrlhf" or "builtin"'),
    ],
)
def test_what_an_engine_cannot_honour_is_an_error(engine, changes, words):
    with pytest.raises(BadInput, match=words):
        planned(inventory(8), engine=engine, **changes)


VALUES = {
    "data": {"max_prompt_tokens": 77},
    "algorithm": {"advantage": "rloo", "kl_coef": 0.3, "kl_in": "loss", "kl_estimator": "k2", "gamma": 0.3}
    | {"lam": 0.3, "clip": 0.3, "dual_clip": 7.0, "value_clip": 0.3, "entropy_coef": 0.3}
    | {"old_logprobs": "sampler"}
    | {"mismatch_cap": 7.0, "max_mismatch": 0.3, "clip_high": 0.4, "loss": "gspo", "overlong_tokens": 5},
    "rollout": {"prompts": 8, "samples": 8, "max_new_tokens": 7, "temperature": 0.3, "eval_temperature": 0.3}
    | {"max_sequences": 7, "gpu_memory_utilization": 0.3, "enforce_eager": True, "weight_transfer": "plain"}
    | {"lag": 1, "refill": True, "refill_rounds": 7},
    "train": {"steps": 7, "epochs": 7, "eval_every": 7, "batch": 64, "ppo_epochs": 7, "micro_batch": 2}
    | {"micro_tokens": 7777, "lr": 0.3, "critic_lr": 0.3, "schedule": "cosine", "warmup_steps": 7}
    | {"critic_warmup": 7, "weight_decay": 0.3, "max_grad_norm": 0.3, "zero_stage": 1, "precision": "fp32"}
    | {"offload": True, "gradient_checkpointing": False, "lora_rank": 7, "seed": 7, "timeout": 7.0},
    "placement": {
        "mode": "split",
        "learners": 4,
        "critics": 2,
        "engines": 4,
        "tensor_parallel": 2,
        "cpus": 2,
    },
    "checkpoint": {"every": 7, "keep": 7, "score": "kl", "order": "min"},
}


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
def test_every_key_changes_the_command_or_is_refused(engine):
    job = merged(JOB, {"engine": engine, "data": {"eval": "org/prompts"}})
    usual = planned(inventory(8), job).demand.command
    for table, values in VALUES.items():
        for key, value in values.items():
            try:
                assert planned(inventory(8), job, **{table: {key: value}}).demand.command != usual, key
            except BadInput as error:
                assert f"{table}.{key}" in str(error)


def test_extra_options_pass_through_and_are_planned():
    plan = planned(
        inventory(8), engine="openrlhf", extra={"rollout": {"top_p": 0.9}, "train.async_enable": True}
    )
    assert "--rollout.top_p 0.9 --train.async_enable" in " ".join(plan.demand.command)
    assert [(claim.roles[-1], claim.count) for claim in plan.demand.claims] == [("critic", 4), ("sampler", 4)]


def test_the_best_is_kept_unless_the_job_has_no_held_out_rows_or_declines():
    def models(data, **checkpoint):
        return planned(inventory(8), data=data, checkpoint=checkpoint).demand.workload.models_kept

    held_out = {"eval": "org/more"}
    assert [models(held_out), models(held_out, keep=0), models(held_out, every=0), models({})] == [2, 1, 1, 1]
    plan = planned(inventory(8), engine="openrlhf", data=held_out, train={"eval_every": 5})
    assert "none" not in plan.demand.command
