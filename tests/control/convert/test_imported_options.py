"""An imported job is one that the pinned trainer accepts, with the script's own reward, or it is refused."""

import tomllib

import pytest

from clusterctl.control.engines.verl.rules import ACTOR, REF, ROLLOUT
from clusterctl.control.plan import render
from clusterctl.errors import BadInput
from tests.control.convert.test_launch_scripts import imported
from tests.control.engines.kit import inventory, planned, script_plan

VERL = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
  data.train_files=/data/a.parquet \\
  actor_rollout_ref.model.path=/models/small \\
  {ROLLOUT}.name=vllm {ROLLOUT}.n=4 {ACTOR}.use_dynamic_bsz=True """
OPENRLHF = """python -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path org/model \\
  --train.colocate_all --data.prompt_dataset org/prompts --vllm.num_engines 8 """
SERVICE = OPENRLHF + "--reward.remote_url http://judge/score "
GRADER = "def grade(data_source, solution_str, ground_truth, extra_info=None):\n    return 1.0\n"


def plan_of(folder, text, engine=None):
    return planned(inventory(8), tomllib.loads(imported(folder, text, engine).toml()), folder)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (VERL + "model_engine=megatron", "use FSDP"),
        (VERL + f"{ACTOR}.megatron.tensor_model_parallel_size=2", "use FSDP"),
        (VERL + f"{ACTOR}.strategy=veomni", "use FSDP"),
        (VERL + "actor@actor_rollout_ref.actor=my_actor", "use FSDP"),
        (VERL + "--config-path=config --config-name=ppo_megatron_trainer.yaml", "use FSDP"),
        (VERL + "--config-name mine", "another config"),
        (VERL + "--config-path /my/config", "another config"),
        (VERL.replace("verl.trainer", "recipe.mine"), "not the entry point of verl"),
        (SERVICE.replace("openrlhf.cli", "mine"), "not the entry point of OpenRLHF"),
    ],
)
def test_what_cannot_be_run_is_refused_whole(tmp_path, text, words):
    with pytest.raises(BadInput, match=words):
        imported(tmp_path, text)
    with pytest.raises(BadInput, match=words):
        script_plan(inventory(8), tmp_path, text)


def test_verls_own_config_may_be_named_and_megatron_may_be_left_behind(tmp_path):
    assert plan_of(tmp_path, VERL + "--config-path=./config --config-name=ppo_trainer model_engine=dp").fits
    assert plan_of(tmp_path, VERL + "model_engine=megatron", "builtin").fits


@pytest.mark.parametrize(
    ("written", "passed"),
    [
        ("critic.model.fsdp_config.param_offload=True", "critic.fsdp.param_offload=True"),
        (f"{ACTOR}.grad_clip=0.5", f"{ACTOR}.optim.clip_grad=0.5"),
        (f"{ACTOR}.optim.warmup_style=cosine", f"{ACTOR}.optim.lr_scheduler_type=cosine"),
        (f"+{ACTOR}.optim.lr=0.25", f"{ACTOR}.optim.lr=0.25"),
        ("+trainer.val_before_train=True", "trainer.val_before_train=True"),
        (f"{ROLLOUT}.engine_kwargs.vllm.swap_space=4", f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=4"),
        (f"{REF}.log_prob_micro_batch_size=32", f"{REF}.log_prob_micro_batch_size_per_gpu=4"),
        ("reward_model.reward_manager=dapo", "reward.reward_manager.name=dapo"),
        ("+reward_model.reward_kwargs.max_resp_len=9", "+reward.reward_kwargs.max_resp_len=9"),
        (
            "reward_model.enable=True reward_model.model.path=org/judge",
            "reward.reward_model.model_path=org/judge",
        ),
        ("actor_rollout_ref.model.target_modules=mlp", "actor_rollout_ref.model.target_modules=mlp"),
        ("data.train_files=[/a.parquet,/b.parquet]", "data.train_files=[/a.parquet,/b.parquet]"),
        ("critic.model.path=$HOME/critic", 'critic.model.path="{home}/critic"'),
    ],
)
def test_an_option_reaches_verl_as_it_is_spelt_today(tmp_path, written, passed):
    plan = plan_of(tmp_path, VERL + written)
    assert plan.problems == [] and passed in plan.demand.command


@pytest.mark.parametrize(
    "option", [f"{ROLLOUT}.n_val", "ray_kwargs.ray_init.runtime_env.py_executable", "ray_init.num_cpus"]
)
def test_what_is_gone_or_a_launchers_own_is_named_and_left_out(tmp_path, option):
    text = f"uv run --frozen {VERL} {option}=4"
    assert option in str(imported(tmp_path, text).dropped)
    plan = plan_of(tmp_path, text)
    assert plan.fits and option.rpartition(".")[2] not in str(plan.demand.command)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (VERL + f"{ROLLOUT}.n_val=4", "n_val is not an option"),
        (VERL + "custom_reward_function.path=/r.py", "write reward.custom_reward_function.path"),
        (SERVICE + "--rollout.top_k 5", "top_k is not a flag"),
    ],
)
def test_a_planned_script_is_held_to_the_options(tmp_path, text, words):
    assert words in script_plan(inventory(8), tmp_path, text).problems[0]


def test_openrlhfs_correction_keeps_its_meaning(tmp_path):
    old = "--algo.advantage.is_correction_enable --algo.advantage.is_correction_type icepop"
    plan = plan_of(tmp_path, SERVICE + old)
    assert plan.fits and "_level token --algo.advantage.is_correction_mode mask" in " ".join(
        plan.demand.command
    )


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        (VERL + "reward.custom_reward_function.path=$(find_it)/grade.py", None),
        (VERL + "reward.custom_reward_function.path=$(find_it)", None),
        (VERL + "reward.custom_reward_function.path=$(find_it)/grade.py", "builtin"),
        (VERL + "reward.custom_reward_function.path=", None),
        (VERL + "custom_reward_function.path=missing.py", None),
        (VERL + "reward_model.overlong_buffer.enable=True", None),
        (VERL + "reward_model.reward_manager=prime", None),
        (VERL + "reward.reward_model.enable=$(judged)", None),
        (VERL + "$(cat reward_options)", None),
        (VERL + "reward.reward_manager.name=dapo", "builtin"),
        (
            VERL
            + "+reward.custom_reward_function.reward_kwargs.k=1 reward.custom_reward_function.path=/r.py",
            "openrlhf",
        ),
        (OPENRLHF + "--reward.remote_url $(find_it)", None),
        (OPENRLHF + "--reward.model_name_or_path $(find_it)", None),
        (OPENRLHF + "--train.agent_func_path /agent.py", "verl"),
    ],
)
def test_a_reward_that_is_not_carried_over_stops_the_job(tmp_path, text, engine):
    try:
        problems = plan_of(tmp_path, text, engine).problems
    except BadInput as error:
        problems = [str(error)]
    assert "reward" in problems[0]


@pytest.mark.parametrize("engine", [None, "builtin"])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_reward_file_on_this_machine_travels(tmp_path, engine, absolute):
    (tmp_path / "grade.py").write_text(GRADER)
    path = tmp_path / "grade.py" if absolute else "grade.py"
    text = VERL + f"custom_reward_function.path={path} custom_reward_function.name=grade"
    job = imported(tmp_path, text, engine).job
    if engine:
        assert job["reward"] == {"function": f"{tmp_path}/grade.py:grade"}
    else:
        assert job["working_dir"] == str(tmp_path)
        assert job["extra"]["reward.custom_reward_function.path"] == "grade.py"
    assert plan_of(tmp_path, text, engine).problems == []


def test_a_local_path_that_does_not_travel_is_pointed_out(tmp_path):
    (tmp_path / "b.parquet").touch()
    notes = imported(tmp_path, VERL + f"data.val_files=[/a.parquet,{tmp_path}/b.parquet]").notes
    assert any(note.startswith("extra.data.val_files is read on the nodes") for note in notes)


def test_several_training_files_move_to_another_engine(tmp_path):
    for text in (
        VERL + "data.train_files=[/a.json,/b.json]",
        SERVICE + "--data.prompt_dataset /a.json,/b.json",
    ):
        assert imported(tmp_path, text, "builtin").job["data"]["train"] == ["node:/a.json", "node:/b.json"]


def test_a_recipe_is_never_said_to_fit(tmp_path):
    recipe = "ray job submit -- python3 -m recipe.mine.main_mine trainer.n_gpus_per_node=8 trainer.nnodes="
    assert "128 GPUs" in script_plan(inventory(8), tmp_path, recipe + "16").problems[0]
    assert not plan_of(tmp_path, recipe + "16").fits
    for text in (recipe + "1", "ray job submit -- python3 train.py", VERL + "$(cat more_options)"):
        assert render.verdict(script_plan(inventory(8), tmp_path, text)).startswith("No verdict")
