"""The lists of verl's and OpenRLHF's options, and the checks of jobs against them."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.control.engines import ENGINES, dialects
from clusterctl.control.engines.external import option_list
from clusterctl.control.engines.verl.options import renamed
from clusterctl.control.engines.verl.rules import ACTOR, ROLLOUT
from clusterctl.control.jobs import load
from clusterctl.control.plan import planner, render
from clusterctl.errors import BadInput
from tests.control.engines.kit import COMMAND, JOB, capacity_of, inventory, planned, run
from tests.control.engines.test_job_keys import VALUES
from tests.lab import REPO

SFT = {"engine": "openrlhf", "task": "sft", "model": JOB["model"], "data": JOB["data"]}
UNCONVERTED = {key: value for key, value in JOB.items() if key != "reward"}


def test_the_lists_are_those_of_the_pinned_trainers(tmp_path):
    assert all(option_list(name)["version"] == ENGINES[name].version for name in ("verl", "openrlhf"))
    if not (sources := REPO / ".build/trainer-sources").exists():
        pytest.skip("run `make test-setup` first")
    generator = Path(__file__).with_name("make_option_lists.py")
    subprocess.run([sys.executable, generator, sources, tmp_path], check=True)
    for name in ("verl/options.json", "openrlhf/options.json"):
        kept = (REPO / "clusterctl/control/engines" / name).read_text()
        assert (tmp_path / name).read_text() == kept, "run `make option-lists`"


@pytest.mark.parametrize("engine", ["verl", "openrlhf"])
def test_the_installed_package_has_the_lists(tmp_path, engine):
    job = JOB | {"engine": engine, "extra": {"no.such": 1}}
    done = run(tmp_path, "plan", "job.toml", "--offline", code=2, job=job, inventory=inventory(8))
    assert "extra.no.such is not" in done.stderr


def test_only_options_that_do_nothing_are_renamed():
    moved = [name for name in option_list("verl")["options"] if renamed(name) != name]
    older = ("reward_model.", "custom_reward_function", "sandbox_fusion")
    assert all(name.startswith(older) or name.endswith((".grad_clip", ".warmup_style")) for name in moved)


@pytest.mark.parametrize("job", [JOB | {"engine": "verl"}, JOB | {"engine": "openrlhf"}, SFT])
@pytest.mark.long
def test_every_option_that_a_key_generates_is_known(job):
    for table, values in VALUES.items():
        for key, value in values.items():
            try:
                problems = planned(inventory(8), job, **{table: {key: value}}).problems
            except BadInput:
                continue
            assert not [text for text in problems if text.partition(" ")[0] not in ("verl", "train.batch")]


@pytest.mark.parametrize(
    ("engine", "name", "value", "words"),
    [
        ("verl", f"{ROLLOUT}.n_val", 4, "is not an option of verl 0.9.1"),
        ("verl", f"+{ROLLOUT}.n_val", 4, "is not an option"),
        ("verl", f"{ROLLOUT}.top_pp", 0.9, f"did you mean {ROLLOUT}.top_p?"),
        ("verl", "critic.model.fsdp_config.param_offload", True, "write critic.fsdp.param_offload"),
        ("verl", f"{ROLLOUT}.limit_images", 2, f"write +{ROLLOUT}.limit_images"),
        ("verl", f"{ROLLOUT}.engine_kwargs.vllm.swap_space", 2, "needs a +"),
        ("verl", f"+{ROLLOUT}.top_p", 0.9, "remove the +"),
        ("verl", f"{ROLLOUT}.top_p", "high", "must be a number"),
        ("verl", "data.shuffle", "false", "must be true or false"),
        ("verl", f"{ROLLOUT}.load_format", "$FORMAT", "no shell will expand"),
        ("verl", f"{ACTOR}.policy_loss.loss_mode", "mine", "use one of"),
        ("verl", "model_engine", "megatron", "use FSDP"),
        ("verl", "critic.strategy", "megatron", "use FSDP"),
        ("verl", f"{ROLLOUT}.mode", "sync", "no longer has"),
        ("verl", f"{ROLLOUT}.expert_parallel_size", 4, "must be 1, or"),
        ("verl", "critic.use_dynamic_bsz", False, "needs critic.ppo_micro_batch_size_per_gpu"),
        ("verl", "ray_kwargs.ray_init.num_cpus", 8, "a running cluster refuses it"),
        ("openrlhf", "rollout.top_pp", 0.9, "did you mean rollout.top_p?"),
        ("openrlhf", "algo.advantage.is_correction_enable", True, "is_correction_level"),
        ("openrlhf", "actor.policy_loss_type", "mine", "use one of ppo, gspo"),
        ("openrlhf", "train.async_queue_size", 1.5, "must be a whole number"),
        ("openrlhf", "actor.adam.betas", 0.9, "takes two values"),
        ("openrlhf", "ds.packing_samples", 1, "takes no value"),
        ("openrlhf", "rollout.top_p", True, "takes one value"),
    ],
)
def test_an_option_that_the_trainer_would_refuse(engine, name, value, words):
    [problem] = planned(inventory(8), engine=engine, extra={name: value}).problems
    assert words in problem


def test_options_that_verl_takes():
    extra = {f"+{ROLLOUT}.limit_images": 2, f"+{ROLLOUT}.engine_kwargs.vllm.swap_space": 2, "+data.mine": 1}
    extra |= {
        f"++{ROLLOUT}.top_p": 0.9,
        "+trainer.rollout_data_dir": "/out",
        f"{ROLLOUT}.top_k": "${trainer.nnodes}",
    }
    extra |= {"algorithm.rollout_correction.rollout_is_threshold": "0.5_2.0"}
    assert planned(inventory(8), engine="verl", extra=extra).problems == []
    own = {"extra": {f"{ACTOR}.policy_loss.loss_mode": "mine"}, "env": {"VERL_USE_EXTERNAL_MODULES": "mine"}}
    assert planned(inventory(8), engine="verl", **own).problems == []


def test_a_plus_does_not_hide_an_option_from_a_key():
    with pytest.raises(BadInput, match="set the same thing"):
        planned(inventory(8), engine="verl", train={"lr": 0.1}, extra={f"++{ACTOR}.optim.lr": 0.2})


def test_sft_has_its_own_list():
    assert "0.11.2's SFT" in planned(inventory(8), SFT, extra={"rollout.top_p": 0.9}).problems[0]


def test_another_version_of_the_trainer_may_have_the_option(tmp_path):
    job = load.make(JOB | {"engine": "verl", "extra": {"no.such": 1}}, [], tmp_path, "job", ship=False)
    found = planner.for_job(job, replace(capacity_of(inventory(8)), installed=lambda _: "0.9.2"))
    assert found.fits and "extra.no.such is not" in found.warnings[-1]


def test_the_preset_has_no_sglang():
    cluster = inventory(8, runtime={"preset": "verl"})
    assert (
        "set it to vllm" in planned(cluster, engine="verl", extra={f"{ROLLOUT}.name": "sglang"}).problems[0]
    )


@pytest.mark.parametrize(
    ("engine", "parse", "name", "value"),
    [
        ("verl", dialects.overrides, "data.train_files", ["/a.parquet", "{data.train.2}"]),
        ("openrlhf", dialects.flags, "data.prompt_dataset", "/a.parquet,{data.train.2}"),
    ],
)
def test_without_a_reward_the_trainer_takes_the_list_of_files(engine, parse, name, value):
    data = {"train": ["node:/a.parquet", "node:~/b.parquet"]}
    assert (
        parse(planned(inventory(8), UNCONVERTED, engine=engine, data=data).demand.command)[0][name] == value
    )


def test_a_command_without_needs_gets_no_verdict():
    found = planned(inventory(8), COMMAND)
    assert found.fits and render.verdict(found).startswith("No verdict")
    assert render.document(found)["fits"] is None
    assert render.verdict(planned(inventory(8), COMMAND, needs={"cpus": 1})) == "It fits"


@pytest.mark.parametrize(
    ("nodes", "changes", "warned"),
    [
        ((0, 8), {}, True),
        ((8, 8), {}, True),
        ((8, 0), {}, False),
        ((0, 8), {"per_worker": True}, False),
        ((0, 8), {"driver": {"gpus": 1}}, False),
    ],
)
def test_a_command_on_the_head_away_from_its_gpus(nodes, changes, warned):
    found = planned(inventory(*nodes), COMMAND, needs={"gpus": 1}, **changes)
    assert any("on the head" in warning for warning in found.warnings) is warned
