"""Whether a job file fits an inventory, and the advice where it does not."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.common.config.load import read_toml
from clusterctl.control.jobs import load
from clusterctl.control.plan import render
from clusterctl.control.plan.planner import for_job
from clusterctl.errors import BadInput
from tests.control.engines.kit import (
    COMMAND,
    JOB,
    advised,
    capacity_of,
    inventory,
    model_folder,
    planned,
    run,
)
from tests.lab import REPO
from tests.lab.lab import merged

TRAINERS = ["builtin", "openrlhf", "verl"]


def test_the_command_draws_the_plan_and_reports_it(tmp_path):
    job = merged(JOB, {"engine": "openrlhf", "model": {"path": model_folder(tmp_path, "7B")}})
    job["train"] = {"zero_stage": 3, "micro_batch": 2}
    shown = run(tmp_path, "plan", "job.toml", "--offline", job=job, inventory=inventory(8, 4, 4)).stdout
    for text in (
        "[A]" * 8,
        "16 of 16 GPUs",
        "256 / 16 ranks",
        "an estimate",
        "Disk:",
        "--train.colocate_all",
    ):
        assert text in shown
    arguments = ("plan", "job.toml", "--offline", "--json", "--set", "placement.learners=32")
    report = json.loads(run(tmp_path, *arguments, code=2).stdout)
    assert (report["fits"], report["gpus_needed"]) == (False, 32)
    assert "the cluster has 16" in report["problems"][0]
    assert report["advice"] == "--set placement.learners=16"


def test_a_job_that_cannot_be_read_is_still_one_json_document(tmp_path):
    done = run(
        tmp_path, "plan", "job.toml", "--json", code=2, job=JOB | {"trian": {}}, inventory=inventory(8)
    )
    assert json.loads(done.stdout)["fits"] is False and "did you mean train" in done.stderr


def test_the_7b_example_on_uneven_nodes(tmp_path):
    job = merged(
        read_toml(REPO / "examples/simplerl-7b.toml"), {"model": {"path": model_folder(tmp_path, "7B")}}
    )
    assert planned(inventory(8, 8, 8, 8), job).fits
    refused = planned(inventory(8, 4, 4), job)
    assert not refused.fits and refused.devices == 32
    for plan in (
        planned(inventory(8, 4, 4), job, settings=advised(refused)),
        planned(inventory(8, 4, 4), job, placement=None),
    ):
        assert (plan.fits, plan.tight, plan.devices, plan.outcome.verdict) == (True, False, 16, "always")


@pytest.mark.parametrize("engine", TRAINERS)
def test_changing_the_engine_moves_a_job(engine):
    plan = planned(inventory(8, 4, 4), engine=engine, train={"steps": 7})
    assert (plan.problems, plan.devices, plan.launch.job.placement.learners) == ([], 16, 16)
    limit = {"openrlhf": "--data.max_samples 448", "verl": "trainer.total_training_steps=7", "builtin": ""}
    assert limit[engine] in " ".join(plan.demand.command)


@pytest.mark.parametrize("engine", TRAINERS)
@pytest.mark.parametrize(
    "file", [REPO / "ppo.toml", REPO / "examples/gsm8k.toml"], ids=lambda file: file.name
)
def test_the_shipped_jobs_suit_every_trainer(file, engine):
    assert planned(inventory(8), read_toml(file), file.parent, engine=engine).problems == []


def test_verl_cuts_uneven_nodes_into_equal_groups():
    plan = planned(inventory(8, 4), engine="verl", rollout={"prompts": 48})
    assert {"trainer.nnodes=3", "trainer.n_gpus_per_node=4"} <= set(plan.demand.command)


def test_verls_critic_gets_the_one_size_that_it_heeds():
    plan = planned(inventory(8), engine="verl", train={"micro_batch": 2}, data={"max_prompt_tokens": 488})
    assert "+critic.ppo_infer_max_token_len_per_gpu=2000" in plan.demand.command


def test_a_lora_rank_that_vllm_lacks_is_refused():
    assert "above vLLM's 512" in planned(inventory(8), engine="verl", train={"lora_rank": 513}).problems[0]


@pytest.mark.parametrize(("cpus", "fits"), [(32, False), (33, True)])
def test_verl_hides_nine_cpus_beside_three_for_each_gpu(cpus, fits):
    plan = planned(inventory({"gpus": 8, "cpus": cpus}), engine="verl", placement={"learners": 8})
    assert plan.fits == fits and plan.demand.total("CPU") == 33


@settings(max_examples=80)
@given(
    st.sampled_from(TRAINERS),
    st.lists(
        st.fixed_dictionaries({"gpus": st.integers(1, 8), "cpus": st.sampled_from([16, 64])}),
        min_size=1,
        max_size=3,
    ),
    st.fixed_dictionaries({}, optional={key: st.integers(1, 12) for key in ("learners", "engines")}),
    st.fixed_dictionaries({}, optional={"batch": st.integers(1, 300), "micro_batch": st.integers(1, 4)}),
)
@pytest.mark.long
def test_the_advice_fits(engine, nodes, placement, train):
    changes = {"engine": engine, "placement": placement, "train": train}
    plan = planned(inventory(*nodes), **changes)
    if not plan.fits:
        assert planned(inventory(*nodes), settings=advised(plan), **changes).fits, plan.problems


@pytest.mark.parametrize("engine", TRAINERS)
def test_a_batch_that_does_not_divide_gets_the_nearest_that_do(engine):
    plan = planned(inventory(8), engine=engine, train={"batch": 100}, placement={"learners": 8})
    assert "train.batch = 64, or train.batch = 128" in plan.problems[0]


@pytest.mark.parametrize("engine", TRAINERS)
@pytest.mark.parametrize("train", [{"batch": 100}, {"micro_batch": 5}])
def test_a_wrong_batch_is_the_only_problem(tmp_path, engine, train):
    model = {"path": model_folder(tmp_path, "7B")}
    plan = planned(inventory(8), engine=engine, model=model, train=train | {"zero_stage": 3})
    assert (len(plan.problems), plan.devices) == (1, 8) and "pads" not in str(plan.warnings)


def test_advice_promises_no_more_than_it_mends(tmp_path):
    changes = {"model": {"path": model_folder(tmp_path, "7B")}, "data": {"template": "chat"}}
    tight = planned(inventory({"gpus": 8, "gpu_memory": "72GiB"}), train={"zero_stage": 2}, **changes)
    assert tight.tight and tight.advice == ""  # the template refuses it
    refusal = render.refusal(planned(inventory(8), train={"batch": 100, "zero_stage": 3}, **changes))
    assert "This may fit, though it fixes only" in refusal


def test_checkpoints_must_land_where_a_resume_finds_them():
    apart = inventory(8, 8, cluster={"storage": None})
    assert "cluster.storage" in planned(apart, engine="verl", checkpoint={"every": 5}).problems[0]
    assert "cluster.storage" in planned(apart, engine="verl").problems[0]
    assert planned(apart, checkpoint={"every": 5}).fits
    assert planned(inventory(8, cluster={"storage": None}), engine="verl", checkpoint={"every": 5}).fits


def test_an_engine_that_the_preset_lacks_is_refused():
    assert (
        'preset = "verl"' in planned(inventory(8, runtime={"preset": "builtin"}), engine="verl").problems[0]
    )


@pytest.mark.parametrize(
    "job", [*(JOB | {"engine": name} for name in TRAINERS), COMMAND | {"needs": {"gpus": 1}}]
)
def test_nothing_fits_on_an_inventory_without_nodes(job):
    plan = planned({"cluster": {"address": "http://head:8265"}}, job)
    assert not plan.fits and plan.warnings[0] == "the inventory lists no nodes"


def test_a_version_that_is_not_known_is_named():
    cluster = replace(capacity_of(inventory(8)), installed={"verl": "0.10.0"}.get)
    found = for_job(load.make(JOB | {"engine": "verl"}, [], REPO, "job.toml", ship=False), cluster)
    assert found.fits and "verl 0.10.0, and these options are those of 0.9.1" in found.warnings[-1]


def test_npus_take_sft_and_refuse_ppo(tmp_path):
    [problem] = planned(inventory({"npus": 8}), engine="openrlhf").problems
    assert "Ascend" in problem and "cannot use NPUs" in planned(inventory({"npus": 8})).warnings[0]
    assert planned(inventory({"npus": 8}), COMMAND, needs={"gpus": 1}).change == {
        "needs.gpus": 0,
        "needs.npus": 1,
    }
    example = REPO / "examples/ascend-sft"
    done = run(
        tmp_path, "plan", example / "job.toml", "-i", example / "inventory.toml", "--offline", "--json"
    )
    report = json.loads(done.stdout)
    command = " ".join(report["command"])
    assert report["npus_needed"] == 1 and command.startswith("deepspeed") and "packing" not in command
    for flag in ("openrlhf.cli.train_sft", "attn_implementation eager", "--ds.adam_offload", "lora.rank 8"):
        assert flag in command


def test_workers_are_counted_node_by_node():
    job = read_toml(REPO / "examples/ray-train/job.toml")
    assert planned(inventory({"gpus": 8, "cpus": 32}), job, working_dir=None).fits
    plan = planned(inventory({"gpus": 4, "cpus": 14}, {"gpus": 4, "cpus": 18}), job, working_dir=None)
    assert "hold 7 such workers" in plan.problems[0] and plan.change == {"needs.cpus": 3}


def test_the_driver_counts_and_verls_variables_mean_it():
    env = {"VERL_DRIVER_NUM_GPUS": "1", "VERL_DRIVER_RESOURCES": '{"driver": 1}', "KEPT": "1"}
    plan = planned(inventory(4, {"gpus": 5, "resources": {"driver": 1}}), env=env)
    assert (plan.devices, plan.launch.job.env) == (9, {"KEPT": "1"})
    assert plan.launch.bundles[0] == {"GPU": 1, "driver": 1}
    assert "1 driver" in planned(inventory(8), COMMAND, env=env).problems[0]
    assert "rack = b" in planned(inventory(8), COMMAND, driver={"labels": {"rack": "b"}}).problems[0]
    with pytest.raises(BadInput, match="say different things"):
        planned(inventory(8), env=env, driver={"gpus": 2})


def test_a_driver_that_may_take_the_wrong_node_is_a_toss_up():
    plan = planned(inventory(4, 1), COMMAND, driver={"gpus": 1}, needs={"gpus": 4})
    assert (
        plan.fits
        and plan.outcome.verdict == "maybe"
        and "depends on the nodes that Ray picks" in plan.warnings[0]
    )


@pytest.mark.parametrize("engine", TRAINERS)
def test_absurd_sizes_are_refused_at_once(engine):
    for placement in ({"learners": 2**30}, {"engines": 2**30}, {"learners": 99_999}):
        try:
            assert not planned(inventory(8), engine=engine, placement=placement).fits
        except BadInput as error:
            assert "placement." in str(error)
